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
      - run: nox -s report -- qfsdp-results/gpu
      - run: cp qfsdp-results/gpu/results.json site/
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
  publish:
    needs: matrix
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
