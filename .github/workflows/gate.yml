# For a backend's repository to call on `pull_request`; see docs/gate.md.
name: FSDP gate
on:
  workflow_call:
    inputs:
      backend:
        description: torchao, bitsandbytes or modelopt
        type: string
        required: true
      harness:
        description: The repository of qfsdp-matrix, as OWNER/NAME
        type: string
        required: true
      harness-ref:
        type: string
        default: main
      runner:
        type: string
        default: ubuntu-latest
      profile:
        type: string
        default: pr
      waivers:
        description: A waivers file in the pull request's tree
        type: string
        default: ""
permissions:
  contents: read
jobs:
  gate:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.harness }}
          ref: ${{ inputs.harness-ref }}
          path: harness
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha || github.event.before }}
          path: base
          submodules: recursive
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: head
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - name: Run the base and the head, and compare them
        env:
          BACKEND: ${{ inputs.backend }}
          PROFILE: ${{ inputs.profile }}
          WAIVERS: ${{ inputs.waivers }}
        run: >-
          nox -f harness/noxfile.py -s gate -- "$BACKEND" base head --profile "$PROFILE"
          --markdown "$GITHUB_STEP_SUMMARY" ${WAIVERS:+--waivers "head/$WAIVERS"}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: qfsdp-${{ inputs.backend }}
          path: harness/qfsdp-results/gate
