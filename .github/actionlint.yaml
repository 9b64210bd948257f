self-hosted-runner:
  labels: [ascend-a2, ascend-a3, builder-arm]
