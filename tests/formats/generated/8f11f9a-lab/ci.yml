version: 1
registry: registry.example.com/lab

gitlab:
  install: git+https://gitlab.example.com/tools/ci-lib.git
  version: 19.1
  tags: [cpu-arm]
  builders: {arm64: [cpu-arm]}
github:
  install: git+https://github.example.com/tools/ci-lib.git
  image: python:3.12
  tags: [cpu-arm]
  builders: {arm64: [cpu-arm]}
  login: true

runners:
  A3:
    - {count: 2, arch: arm64, tags: [a3-2]}
    - {count: 4, arch: arm64, tags: [a3-4]}
    - {count: 8, arch: arm64, tags: [a3-8]}

matrices:
  newest:
    image: ascend
    axes: &newest {device: A3, cann: 9.0.0, torch: 2.10.0, python: 3.11}
  versions:
    image: ascend
    axes: {device: A3, cann: [8.5.0, 9.0.0], torch: [2.9.0, 2.10.0], python: 3.11}
    listed_only: true
  models:  # one cell for each model, with the chips that it needs
    image: ascend
    include:
      - {<<: *newest, MODEL: small, CHIPS: 2}
      - {<<: *newest, MODEL: medium, CHIPS: 4}
      - {<<: *newest, MODEL: large, CHIPS: 8}

.on-chips: &on-chips
  backend: hccl
  setup:
    - pip install dist/*.whl                       # from the step `kernels`
    - source /usr/local/Ascend/nnal/atb/set_env.sh
  keep_exports: true                               # so the tests get what that script exports
  env:
    HF_HOME: "{env:HF_HOME:/models}"               # the runner's own value, or else /models
    HF_TOKEN: "{env:HF_TOKEN}"                     # a secret of your CI
    LD_LIBRARY_PATH: "/opt/kernels:{env:LD_LIBRARY_PATH}"

suites:
  unit: {tests: tests/unit, backend: gloo}
  e2e:
    <<: *on-chips
    tests: [tests/e2e/**/test_*.py, "!tests/e2e/test_soak.py"]
    ranks: 4
    shards: 2
    artifacts: profiles
    overrides:
      "*::test_graph_mode": {env: {TASK_QUEUE_ENABLE: 1}}
      "*::test_resume": {xfail: loses the optimizer's state}
  models:
    <<: *on-chips
    tests: "@tests/nightly.txt"
    ranks: "{CHIPS}"
    timeout: 1h
    job_timeout: 3h

.kernels: &kernels  # built once for each cell, in its image, on a runner with no chips
  name: kernels
  run: pip wheel --no-deps --no-build-isolation -w dist .
  artifacts: dist
  cache: {paths: build, key_files: [csrc, setup.py]}

workflows:
  merge-request:
    when: [merge_request, default_branch]
    stages:
      build:
        - {suite: unit}
        - {<<: *kernels, matrix: newest, label: npu-tests}
      test:
        - {suite: e2e, matrix: newest, label: npu-tests}
  nightly:
    when: [schedule, manual]
    stages:
      build:
        - {<<: *kernels, matrix: versions}
      test:
        - {suite: e2e, matrix: versions}
        - suite: models
          matrix: models
          gitlab: {resource_group: models}         # the platform's own keys
          github: {environment: models}
      after:
        - {name: tell, run: tools/tell-the-team.sh, when: failure}
        - {name: usage, run: tools/record-usage.sh, when: always}
