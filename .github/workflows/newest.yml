# Runs the newest releases each week, gates them on the baseline, and publishes the page.
# It runs again when a GPU run ends, however that ended, so that the page has its results.
name: Newest releases
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_run:
    workflows: [GPU matrix]
    types: [completed]
  workflow_dispatch:
permissions:
  actions: read
  contents: read
concurrency: pages
jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    outputs:
      page: ${{ steps.page.outcome }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox '.[torchao,bitsandbytes,modelopt,accelerate]'
      - run: qfsdp-matrix run --device cpu --out newest
      - name: Gate on the baseline
        if: ${{ !cancelled() }}
        run: >-
          qfsdp-matrix gate reports/baseline.json newest --waivers reports/waivers.toml
          --markdown "$GITHUB_STEP_SUMMARY"
      - name: Fetch the last GPU run, if there is one
        if: ${{ !cancelled() }}
        continue-on-error: true
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          artifacts="repos/$GITHUB_REPOSITORY/actions/artifacts?name=gpu-results"
          ours='.workflow_run | select(.head_repository_id == .repository_id) | .id'
          last=$(gh api "$artifacts" --jq "[.artifacts[] | select(.expired | not) | $ours] | max")
          gh run download "$last" --name gpu-results --dir gpu
      # A regression fails the job, and is published all the same.
      - if: ${{ !cancelled() }}
        id: page
        run: nox --no-venv -s report -- newest ${{ hashFiles('gpu/results.json') && 'gpu' || '' }}
      - if: ${{ !cancelled() && steps.page.outcome == 'success' }}
        uses: actions/upload-pages-artifact@v3
        with:
          path: site
  publish:
    needs: run
    if: ${{ !cancelled() && needs.run.outputs.page == 'success' }}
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
