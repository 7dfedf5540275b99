apiVersion: v2
name: conan-engine
description: CoNAN on a supervised Triton Inference Server
version: 0.2.0
appVersion: 0.2.0
