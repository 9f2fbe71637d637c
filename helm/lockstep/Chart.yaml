apiVersion: v2
name: lockstep
description: The operator and REST service of Lockstep, which trains a model on several workers.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
