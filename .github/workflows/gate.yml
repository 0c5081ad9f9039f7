# For a backend's repository to call on `pull_request` and `merge_group`; see docs/gate.md.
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
      adapter:
        description: An adapter in the pull request's tree, as FILE.py:CLASS
        type: string
        default: ""
      torch:
        description: The version of torch, if not the one that the harness pins
        type: string
        default: ""
      base:
        description: The ref to compare with. A scheduled or manual run must give it
        type: string
        default: ""
permissions:
  contents: read
jobs:
  gate:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 120
    env:
      BASE: >-
        ${{ inputs.base || github.event.pull_request.base.sha
        || github.event.merge_group.base_sha || github.event.before }}
    steps:
      - name: Require a base
        run: |
          case "$BASE" in "" | 0000000000000000000000000000000000000000)
            echo "::error::This event has no base to compare with. Set the input 'base'."
            exit 2
          esac
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.harness }}
          ref: ${{ inputs.harness-ref }}
          path: harness
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ env.BASE }}
          path: base
          submodules: recursive
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: head
          submodules: recursive
          persist-credentials: false
      - name: Refuse to compare a commit with itself
        run: |
          if [ "$(git -C base rev-parse HEAD)" = "$(git -C head rev-parse HEAD)" ]; then
            echo "::error::The base and the head are the same commit. Set the input 'base'."
            exit 2
          fi
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - name: Run the base and the head, and compare them
        env:
          BACKEND: ${{ inputs.backend }}
          PROFILE: ${{ inputs.profile }}
          WAIVERS: ${{ inputs.waivers }}
          ADAPTER: ${{ inputs.adapter }}
          TORCH: ${{ inputs.torch }}
        run: |
          options=(--profile "$PROFILE" --markdown "$GITHUB_STEP_SUMMARY")
          if [ -n "$WAIVERS" ]; then options+=(--waivers "head/$WAIVERS"); fi
          if [ -n "$TORCH" ]; then options+=(--torch "$TORCH"); fi
          if [ -n "$ADAPTER" ]; then options+=(--adapter "head/$ADAPTER"); fi
          if [ -f "base/${ADAPTER%:*}" ]; then options+=(--base-adapter "base/$ADAPTER"); fi
          nox -f harness/noxfile.py -s gate -- "$BACKEND" base head "${options[@]}"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: qfsdp-${{ inputs.backend }}
          path: harness/qfsdp-results/gate
