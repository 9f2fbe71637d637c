#pragma once

#include "lockstep/data_parallel.h"
#include "lockstep/gradient_queue.h"
#include "lockstep/loader.h"
#include "lockstep/perceptron.h"
#include "lockstep/process_group.h"
