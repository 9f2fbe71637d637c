cmake_minimum_required(VERSION 4.4)
project(LockstepExamples LANGUAGES CXX)

find_package(lockstep REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)

add_executable(fashion-mlp fashion_mlp.cpp)
target_link_libraries(fashion-mlp PRIVATE lockstep::lockstep)

add_executable(eigen-model eigen_model.cpp)
target_link_libraries(eigen-model PRIVATE lockstep::lockstep Eigen3::Eigen)
