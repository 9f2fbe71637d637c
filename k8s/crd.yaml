# Made by scripts/generate from the manifest's schema.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: trainingjobs.lockstep.dev}
spec:
  group: lockstep.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    shortNames: [tj]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
    additionalPrinterColumns:
    - {name: Phase, type: string, jsonPath: .status.phase, priority: 0}
    - {name: Reason, type: string, jsonPath: '.status.conditions[0].reason', priority: 0}
    - {name: Pods, type: integer, jsonPath: .status.replicas, priority: 0}
    - {name: Step, type: integer, jsonPath: .status.step, priority: 0}
    - {name: Of, type: integer, jsonPath: .status.totalSteps, priority: 0}
    - {name: Loss, type: number, jsonPath: .status.loss, priority: 0}
    - {name: Accuracy, type: number, jsonPath: .status.validation.accuracy, priority: 0}
    - {name: Samples/s, type: number, jsonPath: .status.samplesPerSecond, priority: 1}
    - {name: Restarts, type: integer, jsonPath: .status.restarts, priority: 1}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp, priority: 0}
    schema:
      openAPIV3Schema:
        type: object
        description: An elastic, data-parallel training job.
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              replicas: {type: integer, minimum: 1, maximum: 4096, default: 1}
              minReplicas: {type: integer, minimum: 1, maximum: 4096}
              workersPerPod: {type: integer, minimum: 1, maximum: 256}
              device:
                enum: [cpu, cuda]
                type: string
              suspend: {type: boolean}
              model:
                type: object
                properties:
                  layers:
                    type: array
                    minItems: 1
                    maxItems: 1000
                    items:
                      type: object
                      required: [type]
                      properties:
                        type:
                          enum: [linear, conv2d, maxPool2d, avgPool2d, dropout, residual, flatten, relu,
                            gelu, tanh, sigmoid, layerNorm, batchNorm]
                          type: string
                        units: {type: integer, minimum: 1, maximum: 1000000000}
                        channels: {type: integer, minimum: 1, maximum: 1000000000}
                        kernel: {type: integer, minimum: 1, maximum: 4096}
                        stride: {type: integer, minimum: 1, maximum: 4096}
                        padding: {type: integer, minimum: 0, maximum: 4096}
                        rate: {type: number, minimum: 0, maximum: 0.999}
                        layers:
                          type: array
                          minItems: 1
                          maxItems: 1000
                          items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  gpt2:
                    type: object
                    required: [layers, heads, width, context, vocabulary]
                    properties:
                      layers: {type: integer, minimum: 1, maximum: 1000}
                      heads: {type: integer, minimum: 1, maximum: 1000000000}
                      width: {type: integer, minimum: 1, maximum: 1000000000}
                      context: {type: integer, minimum: 1, maximum: 1000000000}
                      vocabulary: {type: integer, minimum: 2, maximum: 16000000}
                  weights: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
              loss:
                enum: [crossEntropy, binaryCrossEntropy, mse]
                type: string
              data:
                type: object
                properties:
                  claim: {type: string, description: 'at most 253 lower-case letters, digits, ''-'' and
                      ''.'', starting and ending with a letter or digit', pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$',
                    maxLength: 253}
                  train:
                    type: object
                    properties:
                      inputs: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      labels: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      csv: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      label: {type: string, description: 'the name of a column, in quotes if it is a number',
                        maxLength: 1024}
                      text: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      tokens: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      fraction: {type: number, minimum: 0, exclusiveMinimum: true, maximum: 1, exclusiveMaximum: true}
                  validation:
                    type: object
                    properties:
                      inputs: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      labels: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      csv: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      label: {type: string, description: 'the name of a column, in quotes if it is a number',
                        maxLength: 1024}
                      text: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      tokens: {type: string, description: the path of a file, minLength: 1, maxLength: 4096}
                      fraction: {type: number, minimum: 0, exclusiveMinimum: true, maximum: 1, exclusiveMaximum: true}
                  shape:
                    type: array
                    minItems: 1
                    maxItems: 8
                    items: {type: integer, minimum: 1, maximum: 1000000000}
                  scale: {type: number, maximum: 1.0e+30, minimum: 0, exclusiveMinimum: true}
                  standardize: {type: boolean}
                  columns:
                    type: object
                    properties:
                      ignore:
                        type: array
                        minItems: 0
                        maxItems: 10000
                        items: {type: string, description: 'the name of a column, in quotes if it is a
                            number', maxLength: 1024}
                      categorical:
                        type: array
                        minItems: 0
                        maxItems: 10000
                        items: {type: string, description: 'the name of a column, in quotes if it is a
                            number', maxLength: 1024}
                      missing:
                        enum: [error, mean, drop]
                        type: string
                  shuffle: {type: boolean}
                  dropLast: {type: boolean}
              optimizer:
                type: object
                properties:
                  type:
                    enum: [sgd, adam, adamw]
                    type: string
                  learningRate: {type: number, minimum: 0}
                  momentum: {type: number, minimum: 0, maximum: 1, exclusiveMaximum: true}
                  nesterov: {type: boolean}
                  weightDecay: {type: number, minimum: 0}
                  betas:
                    type: array
                    minItems: 2
                    maxItems: 2
                    items: {type: number, minimum: 0, maximum: 1, exclusiveMaximum: true}
                  epsilon: {type: number, minimum: 1.0e-30}
              training:
                type: object
                required: [globalBatchSize]
                properties:
                  epochs: {type: integer, minimum: 1, maximum: 1000000}
                  steps: {type: integer, minimum: 1, maximum: 1000000000000}
                  globalBatchSize: {type: integer, minimum: 1, maximum: 1000000000}
                  microBatchSize: {type: integer, minimum: 1, maximum: 1000000000}
                  seed: {type: integer, minimum: 0}
                  reproducible: {type: boolean}
                  precision:
                    enum: [fp32, bf16]
                    type: string
                  clipNorm: {type: number, minimum: 0, exclusiveMinimum: true}
                  schedule:
                    type: object
                    properties:
                      type:
                        enum: [constant, linear, cosine]
                        type: string
                      warmupSteps: {type: integer, minimum: 0, maximum: 1000000000000}
                  logEvery: {type: integer, minimum: 1, maximum: 1000000000}
              sync:
                type: object
                properties:
                  preset:
                    enum: [cpuMpi, gpuNccl, mixedGloo, largeScale, lowBandwidth]
                    type: string
                  backend:
                    enum: [auto, shm, threads, gloo, tcp, nccl, mpi]
                    type: string
                  strategy:
                    enum: [auto, allReduce, hierarchical, reduceScatter, async, localSgd, diloco]
                    type: string
                  every: {type: integer, minimum: 1, maximum: 5000}
                  aggregation:
                    enum: [weighted, average, sum]
                    type: string
                  compression:
                    type: object
                    properties:
                      method:
                        enum: [none, bf16, int8, topK, randomK, powerSgd]
                        type: string
                      ratio: {type: number, minimum: 1.0e-06, maximum: 1}
                      rank: {type: integer, minimum: 1, maximum: 1024}
                      minBytes: {type: integer, minimum: 0, maximum: 1000000000000}
                  bucketSizeMb: {type: number, maximum: 1000000, minimum: 0, exclusiveMinimum: true}
                  overlap: {type: boolean}
                  balance: {type: boolean}
                  heartbeatTimeoutSeconds: {type: number, minimum: 1, maximum: 3600}
                  stallTimeoutSeconds: {type: number, minimum: 1, maximum: 1000000}
              pipelineStages: {type: integer, minimum: 1, maximum: 1024}
              checkpoint:
                type: object
                properties:
                  everySeconds: {type: number, maximum: 1000000000, minimum: 0, exclusiveMinimum: true}
                  keep: {type: integer, minimum: 1, maximum: 1000000}
              resumeFrom: {type: string, description: 'at most 253 lower-case letters, digits, ''-'' and
                  ''.'', starting and ending with a letter or digit', pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$',
                maxLength: 253}
              output:
                type: object
                required: [claim]
                properties:
                  claim: {type: string, description: 'at most 253 lower-case letters, digits, ''-'' and
                      ''.'', starting and ending with a letter or digit', pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$',
                    maxLength: 253}
                  path: {type: string, description: 'a relative path whose parts have letters, digits,
                      ''.'', ''_'' and ''-'', and do not start with ''.''', pattern: '^[-_A-Za-z0-9][-._A-Za-z0-9]*(/[-_A-Za-z0-9][-._A-Za-z0-9]*)*/?$',
                    maxLength: 1024}
              command:
                type: array
                minItems: 1
                maxItems: 1000
                items: {type: string}
              launch:
                enum: [auto, perWorker, perPod]
                type: string
              env:
                type: array
                minItems: 0
                maxItems: 1000
                items:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, description: at most 253 printable ASCII characters other than
                        '=', pattern: '^[ -<>-~]+$', maxLength: 253}
                    value: {type: string, maxLength: 100000}
                    valueFrom: {type: object, x-kubernetes-preserve-unknown-fields: true}
              workingDir: {type: string, description: the path of a directory, minLength: 1, maxLength: 4096}
              image: {type: string, description: the name of a container image, minLength: 1, maxLength: 1024}
              resources: {type: object, x-kubernetes-preserve-unknown-fields: true}
              template: {type: object, x-kubernetes-preserve-unknown-fields: true}
              terminationGracePeriodSeconds: {type: integer, minimum: 0, maximum: 86400}
              backoffLimit: {type: integer, minimum: 0, maximum: 1000000}
              activeDeadlineSeconds: {type: integer, minimum: 1, maximum: 1000000000}
              ttlSecondsAfterFinished: {type: integer, minimum: 0, maximum: 1000000000}
            x-kubernetes-validations:
            - {rule: '!has(self.minReplicas) || self.minReplicas <= self.replicas', message: 'minReplicas
                is more than replicas, so the job would never run'}
            - {rule: 'self.replicas * self.?workersPerPod.orValue(1) <= 16384', message: 'a job has at
                most 16,384 workers'}
            - {rule: has(self.command) || has(self.model) && has(self.data) && has(self.training), message: 'give
                model, data and training, or a command'}
            - {rule: '!has(self.training) || has(self.training.epochs) != has(self.training.steps)', message: set
                exactly one of epochs and steps}
            - {rule: '!self.?training.?reproducible.orValue(false) || self.training.?microBatchSize ==
                oldSelf.training.?microBatchSize', message: training.microBatchSize is immutable when
                training.reproducible is true}
            - {rule: 'has(self.workersPerPod) ? has(oldSelf.workersPerPod) && self.workersPerPod == oldSelf.workersPerPod
                : !(has(oldSelf.workersPerPod))', message: workersPerPod is immutable}
            - {rule: 'has(self.device) ? has(oldSelf.device) && self.device == oldSelf.device : !(has(oldSelf.device))',
              message: device is immutable}
            - {rule: 'has(self.model) ? has(oldSelf.model) && self.model == oldSelf.model : !(has(oldSelf.model))',
              message: model is immutable}
            - {rule: 'has(self.loss) ? has(oldSelf.loss) && self.loss == oldSelf.loss : !(has(oldSelf.loss))',
              message: loss is immutable}
            - {rule: 'has(self.data) ? has(oldSelf.data) && self.data == oldSelf.data : !(has(oldSelf.data))',
              message: data is immutable}
            - {rule: 'has(self.optimizer) ? has(oldSelf.optimizer) && self.optimizer == oldSelf.optimizer
                : !(has(oldSelf.optimizer))', message: optimizer is immutable}
            - {rule: 'has(self.training) && has(self.training.globalBatchSize) ? has(oldSelf.training)
                && has(oldSelf.training.globalBatchSize) && self.training.globalBatchSize == oldSelf.training.globalBatchSize
                : !(has(oldSelf.training) && has(oldSelf.training.globalBatchSize))', message: training.globalBatchSize
                is immutable}
            - {rule: 'has(self.training) && has(self.training.seed) ? has(oldSelf.training) && has(oldSelf.training.seed)
                && self.training.seed == oldSelf.training.seed : !(has(oldSelf.training) && has(oldSelf.training.seed))',
              message: training.seed is immutable}
            - {rule: 'has(self.training) && has(self.training.reproducible) ? has(oldSelf.training) &&
                has(oldSelf.training.reproducible) && self.training.reproducible == oldSelf.training.reproducible
                : !(has(oldSelf.training) && has(oldSelf.training.reproducible))', message: training.reproducible
                is immutable}
            - {rule: 'has(self.training) && has(self.training.precision) ? has(oldSelf.training) && has(oldSelf.training.precision)
                && self.training.precision == oldSelf.training.precision : !(has(oldSelf.training) &&
                has(oldSelf.training.precision))', message: training.precision is immutable}
            - {rule: 'has(self.training) && has(self.training.clipNorm) ? has(oldSelf.training) && has(oldSelf.training.clipNorm)
                && self.training.clipNorm == oldSelf.training.clipNorm : !(has(oldSelf.training) && has(oldSelf.training.clipNorm))',
              message: training.clipNorm is immutable}
            - {rule: 'has(self.training) && has(self.training.schedule) ? has(oldSelf.training) && has(oldSelf.training.schedule)
                && self.training.schedule == oldSelf.training.schedule : !(has(oldSelf.training) && has(oldSelf.training.schedule))',
              message: training.schedule is immutable}
            - {rule: 'has(self.sync) && has(self.sync.preset) ? has(oldSelf.sync) && has(oldSelf.sync.preset)
                && self.sync.preset == oldSelf.sync.preset : !(has(oldSelf.sync) && has(oldSelf.sync.preset))',
              message: sync.preset is immutable}
            - {rule: 'has(self.sync) && has(self.sync.strategy) ? has(oldSelf.sync) && has(oldSelf.sync.strategy)
                && self.sync.strategy == oldSelf.sync.strategy : !(has(oldSelf.sync) && has(oldSelf.sync.strategy))',
              message: sync.strategy is immutable}
            - {rule: 'has(self.sync) && has(self.sync.every) ? has(oldSelf.sync) && has(oldSelf.sync.every)
                && self.sync.every == oldSelf.sync.every : !(has(oldSelf.sync) && has(oldSelf.sync.every))',
              message: sync.every is immutable}
            - {rule: 'has(self.sync) && has(self.sync.aggregation) ? has(oldSelf.sync) && has(oldSelf.sync.aggregation)
                && self.sync.aggregation == oldSelf.sync.aggregation : !(has(oldSelf.sync) && has(oldSelf.sync.aggregation))',
              message: sync.aggregation is immutable}
            - {rule: 'has(self.sync) && has(self.sync.compression) ? has(oldSelf.sync) && has(oldSelf.sync.compression)
                && self.sync.compression == oldSelf.sync.compression : !(has(oldSelf.sync) && has(oldSelf.sync.compression))',
              message: sync.compression is immutable}
            - {rule: 'has(self.pipelineStages) ? has(oldSelf.pipelineStages) && self.pipelineStages ==
                oldSelf.pipelineStages : !(has(oldSelf.pipelineStages))', message: pipelineStages is immutable}
            - {rule: 'has(self.resumeFrom) ? has(oldSelf.resumeFrom) && self.resumeFrom == oldSelf.resumeFrom
                : !(has(oldSelf.resumeFrom))', message: resumeFrom is immutable}
            - {rule: 'has(self.output) ? has(oldSelf.output) && self.output == oldSelf.output : !(has(oldSelf.output))',
              message: output is immutable}
            - {rule: 'has(self.command) ? has(oldSelf.command) && self.command == oldSelf.command : !(has(oldSelf.command))',
              message: command is immutable}
            - {rule: 'has(self.workingDir) ? has(oldSelf.workingDir) && self.workingDir == oldSelf.workingDir
                : !(has(oldSelf.workingDir))', message: workingDir is immutable}
          status:
            type: object
            required: [phase, conditions, replicas, step, totalSteps, generation, workers]
            properties:
              phase:
                enum: [Pending, Running, Suspended, Succeeded, Failed]
                type: string
              conditions:
                type: array
                items:
                  type: object
                  required: [type, status, reason, message, lastTransitionTime]
                  x-kubernetes-preserve-unknown-fields: true
              observedGeneration: {type: integer}
              replicas: {type: integer}
              restarts: {type: integer}
              step: {type: integer}
              totalSteps: {type: integer}
              loss: {type: number}
              samplesPerSecond: {type: number}
              secondsLeft: {type: number}
              generation: {type: integer}
              straggler: {type: integer}
              validation:
                type: object
                properties:
                  loss: {type: number}
                  accuracy: {type: number}
                  auc: {type: number}
                  samples: {type: integer}
              communication:
                type: object
                properties:
                  operations: {type: integer}
                  bytes: {type: integer}
                  averageMs: {type: number}
                  compressionRatio: {type: number}
              workers:
                type: array
                items:
                  type: object
                  properties:
                    rank: {type: integer}
                    pod: {type: integer}
                    host: {type: string}
                    pid: {type: integer}
                    metricsUrl: {type: string}
                    samples: {type: integer}
                    seconds: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    communication:
                      type: object
                      properties:
                        operations: {type: integer}
                        bytes: {type: integer}
                        averageMs: {type: number}
                        compressionRatio: {type: number}
              selector: {type: string, description: The label selector of the job's pods.}
              record: {type: string, description: The operator's internal state.}
