apiVersion: v2
name: conan-engine
description: CoNAN on a supervised Triton Inference Server
version: 0.1.0
appVersion: 0.1.0
