apiVersion: v2
name: orchestrate
description: Runs a sweep of AI-agent evaluations in sealed pods, on Ray, into S3
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
