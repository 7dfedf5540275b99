# Values for the prometheus-adapter chart. They give each pod the metric that the autoscaler reads: the mean time that
# a request waits, in Triton's queue and then in the model's own, which the onnx and tensorrt backends lack.
rules:
  custom:
    - seriesQuery: nv_inference_queue_duration_us{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { as: conan_queue_time_us }
      metricsQuery: >-
        (
          sum by (<<.GroupBy>>) (rate(nv_inference_queue_duration_us{<<.LabelMatchers>>}[1m]))
          + (
            sum by (<<.GroupBy>>) (rate(conan_queue_duration_us{<<.LabelMatchers>>}[1m]))
            or 0 * sum by (<<.GroupBy>>) (nv_inference_queue_duration_us{<<.LabelMatchers>>})
          )
        ) / clamp_min(sum by (<<.GroupBy>>) (rate(nv_inference_request_success{<<.LabelMatchers>>}[1m])), 1)
