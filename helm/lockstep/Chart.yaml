apiVersion: v2
name: lockstep
description: Exact, tensor-parallel LLM serving, as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
