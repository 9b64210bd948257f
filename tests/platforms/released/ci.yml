version: 1
gitlab: {install: ../ci-lib}
suites:
  unit: {tests: tests, shards: 2, fallback_packages: []}
workflows:
  nightly:
    when: schedule
    stages: {test: {suite: unit}}
