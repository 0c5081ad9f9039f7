# Never on a pull request: a self-hosted runner must not run a stranger's code.
name: GPU matrix
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions: {}
concurrency: gpu-matrix
jobs:
  matrix:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s gpu -- --profile full --out qfsdp-results/gpu
        timeout-minutes: 230 # before the job's own limit, so that the finished cells are kept
      # newest.yml puts this on the page. Only one workflow may publish, or each would undo the other.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu-results
          path: qfsdp-results/gpu/results.json
