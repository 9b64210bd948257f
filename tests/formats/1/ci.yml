version: 1
registry: registry.example.com/team

gitlab:
  install: git+https://gitlab.example.com/tools/ci-lib.git
  image: python:3.11
  tags: [plain]
  builders: {arm64: [docker-arm]}

runners:
  A2: {count: 8, arch: arm64, tags: [ascend-a2], only_if: HAS_A2}

images:
  own: {context: ., dockerfile: Lab.Dockerfile, args: {BASE: "lab/cann:{cann}"}}
  ready: {image: "registry.example.com/npu:{cann}"}

matrices:
  pairings:
    image: ascend
    axes: {device: A2, cann: [8.5.0, 9.0.0], torch: 2.9.0, python: 3.11, NPU_ASD_ENABLE: [0, 2]}
    exclude: [{cann: 8.5.0, NPU_ASD_ENABLE: 2}]
    include: [{device: A2, cann: 9.0.0, torch: 2.10.0, torch_npu: 2.10.0}]
    listed_only: true

suites:
  unit:
    tests: [.]
    pytest_args: -k "not slow"
    ranks: 2
    backend: hccl
    fallback: gloo
    launch: torchrun
    span_files: true
    requires:
      device: [A2, A3]
      devices: 2
      backend: hccl
      python: ">=3.9"
      torch: ">=2.3.1"
      torch_npu: ">=2.3.1"
      cann: ">=9"
      cann_modules: {hccl: ">=8.5.0"}
    overrides:
      "*::test_cache":
        requires: {cann: ">=8.6.0"}
        timeout: 20m
        devices: 4
        alone: true
        disabled: hangs on restart
        expect_deaths: true
        retries: 2
    env: {WORLD_RANK: "{rank}"}
    timeout: 90s
    grace: 5
    device_wait: 1h30m
    retries: 1
    jobs: 3
    threads: 4
    reuse: true
    cold: true
    preload: [transformers]
    private_folder: false
    private_network: true
    default: {image: ascend, cann: 9.0.0, torch: 2.10.0, torch_npu: 2.10.0, python: 3.11}
    fallback_packages: [torch==2.13.0, pytest]
    setup: [pip install -e .]
    mounts: ["~/models:/models:ro"]
    pass_env: [HF_HOME]
    shm_size: 8g
    shards: 2
    changes: [src]
    job_timeout: 45m
  paddle: {command: python all_reduce.py, ranks: 2}

workflows:
  nightly:
    when: [merge_request, default_branch, tag, schedule, manual]
    stages:
      build:
        - {name: wheel, run: pip wheel ., artifacts: dist, timeout: 10m, image: "python:3.12", tags: [plain]}
      test:
        - {suite: unit, matrix: pairings, needs: wheel, allow_failure: true}
        - {suite: paddle}
