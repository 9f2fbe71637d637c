openapi: 3.1.0
info: {title: Lockstep, version: v1}
security: [{token: []}]

paths:
  /healthz:
    get: &probe
      summary: Reports that the service is running.
      security: []
      responses:
        "200": &text {description: Text., content: {text/plain: {schema: {type: string}}}}
  /readyz:
    get: *probe

  /v1/jobs:
    parameters:
      - &namespace
        name: namespace
        in: query
        description: The job's namespace. The default is "default".
        schema: {$ref: "#/components/schemas/name"}
    get: &list
      summary: Lists jobs, sorted by name and paginated.
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 500, default: 500}}
        - {name: continue, in: query, description: The token from the previous page., schema: {type: string}}
      responses:
        "200":
          description: One page of jobs.
          content:
            application/json:
              schema:
                type: object
                required: [items]
                properties:
                  items: {type: array, items: {$ref: "#/components/schemas/Job"}}
                  continue: {type: string, description: Absent on the last page.}
        4XX: &problem
          description: An error, as an RFC 9457 problem document.
          content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    post:
      summary: Creates a job, in the namespace from the query or, if that is absent, from the manifest.
      parameters:
        - name: upload
          in: query
          description: The upload against which the manifest's relative paths are resolved.
          schema: &plain {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9._-]*$", maxLength: 253}
      requestBody: &manifestBody
        required: true
        content:
          application/json: &manifest {schema: {$ref: "#/components/schemas/Manifest"}}
          application/yaml: *manifest
      responses:
        "201": &job
          description: The job.
          content: {application/json: {schema: {$ref: "#/components/schemas/Job"}}}
        4XX: *problem

  /v1/validate:
    post:
      summary: Checks whether a job could be created, without its input files. It creates nothing.
      parameters:
        - name: namespace
          in: query
          schema: {$ref: "#/components/schemas/name"}
        - name: uploadBytes
          in: query
          description: The size of the files that the client will upload for the job.
          schema: &size {type: integer, minimum: 0, maximum: 1000000000000000, default: 0}
        - name: parameterCount
          in: query
          description: The model's parameter count, from which the checkpoint size follows.
          schema: *size
      requestBody: *manifestBody
      responses: {"204": {description: No check has failed.}, 4XX: *problem}

  /v1/jobs/{name}:
    parameters:
      - &name {name: name, in: path, required: true, schema: {$ref: "#/components/schemas/name"}}
      - *namespace
    get: &get
      summary: Returns the job, with its status.
      responses: {"200": *job, 4XX: *problem}
    patch:
      summary: Updates mutable fields of the spec.
      requestBody:
        required: true
        content: {application/merge-patch+json: {schema: {type: object}}}
      responses: {"200": *job, 4XX: *problem}
    delete:
      summary: Stops the job and frees its name. The status code is 202 if its pods are still stopping.
      parameters:
        - name: purge
          in: query
          description: Also removes the job's results.
          schema: {type: boolean, default: false}
      responses: &deleted {"200": *job, "202": *job, 4XX: *problem}
  /v1/jobs/{name}/logs:
    parameters: [*name, *namespace]
    get: &logs
      summary: Returns the job's log.
      parameters:
        - name: follow
          in: query
          description: Keeps streaming until the job has ended or is suspended.
          schema: {type: boolean, default: false}
      responses: {"200": *text, 4XX: *problem}
  /v1/jobs/{name}/files:
    parameters: [*name, *namespace]
    get: &files
      summary: Lists the files of the output directory.
      responses:
        "200":
          description: The files.
          content:
            application/json:
              schema:
                type: object
                required: [items]
                properties:
                  items:
                    type: array
                    items:
                      type: object
                      required: [name, bytes]
                      properties:
                        name: {type: string}
                        bytes: {type: integer}
                        viaLink: {type: boolean, description: True if the name passes through a symbolic link.}
                  links:
                    type: array
                    items:
                      type: object
                      required: [name]
                      properties:
                        name: {type: string}
                        target: {type: string, description: Relative to the output directory. Absent if it is outside.}
        4XX: *problem
  /v1/jobs/{name}/files/{file}:
    parameters:
      - *name
      - *namespace
      - &file {name: file, in: path, required: true, schema: {type: string, minLength: 1}}
    get: &download
      summary: Returns a file from the output directory.
      responses:
        "200": {description: The file., content: {application/octet-stream: {}}}
        4XX: *problem

  /v1/results:
    description: Deleted jobs whose output directories are retained.
    parameters: [*namespace]
    get: *list
  /v1/results/{uid}:
    parameters:
      - &uid {name: uid, in: path, required: true, schema: {type: string, minLength: 1}}
      - *namespace
    get: *get
    delete: {summary: Removes the results., responses: *deleted}
  /v1/results/{uid}/logs: {parameters: [*uid, *namespace], get: *logs}
  /v1/results/{uid}/files: {parameters: [*uid, *namespace], get: *files}
  /v1/results/{uid}/files/{file}: {parameters: [*uid, *namespace, *file], get: *download}

  /v1/uploads/{upload}/{file}:
    put:
      summary: Adds a file to an upload, whose name the client chooses.
      parameters:
        - {name: upload, in: path, required: true, schema: *plain}
        - {name: file, in: path, required: true, schema: *plain}
        - *namespace
      requestBody: {content: {application/octet-stream: {schema: {type: string, format: binary}}}}
      responses: {"204": {description: The file is stored.}, 4XX: *problem, "507": *problem}

components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  schemas:
    Problem:
      type: object
      required: [status, detail]
      properties: {status: {type: integer}, detail: {type: string}}
    Job:
      type: object
      required: [apiVersion, kind, metadata, spec, status]
      properties:
        apiVersion: {type: string}
        kind: {type: string}
        metadata:
          type: object
          required: [name, namespace, uid]
          properties: {name: {type: string}, namespace: {type: string}, uid: {type: string}}
        spec: {$ref: "#/components/schemas/Spec"}
        status: {$ref: "#/components/schemas/Status"}
    Status:
      type: object
      required: [phase, conditions, replicas, step, totalSteps, generation, workers]
      properties:
        phase: {enum: [Pending, Running, Suspended, Succeeded, Failed]}
        conditions:
          type: array
          items:
            type: object
            required: [type, status, reason, message, lastTransitionTime]
            additionalProperties: {type: string}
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
          properties: {loss: {type: number}, accuracy: {type: number}, auc: {type: number}, samples: {type: integer}}
        communication: &communication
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
              seconds: {type: object, additionalProperties: {type: number}}
              communication: *communication
