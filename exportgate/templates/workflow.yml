# Checks every export, and gates a pull request against the base branch's baseline.json. Make and commit one with:
#   pytest --save-baseline=baseline.json
# To accept a change that fails, save the baseline again in the pull request. A reviewer then adds the label
# accept-baseline to it. Create that label, protect main, and make `gate` a required check.
name: exportgate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  push:
    branches: [main]

permissions:
  contents: read

env:
  EXPORTGATE: "$requirement"

jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      HAS_TOKEN: ${{ secrets.HF_TOKEN != '' }}
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          # The baseline comes from the base branch.
          fetch-depth: 0
          persist-credentials: false
      # If your checkpoint is not in this repository, fetch it here. The log and the report quote your inputs.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Any pull request can read a cache, a fork's too. So exports are never cached, and the hub's files only
      # without HF_TOKEN, since with it they may be private.
      - uses: actions/cache@v4
        if: env.HAS_TOKEN != 'true'
        with:
          path: ~/.cache/huggingface/hub
          key: exportgate-hub-${{ hashFiles('models.toml') }}
      - name: Install
        run: |
          # Pin library versions in constraints.txt, so that an upgrade comes as a pull request.
          touch constraints.txt
          # The usual build of PyTorch brings gigabytes of CUDA, which this machine cannot use.
          pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu --no-deps "$torch"
          pip install --constraint constraints.txt "$EXPORTGATE"
      - name: Take the baseline from the base branch
        run: |
          base=HEAD
          if [ -n "${GITHUB_BASE_REF:-}" ]; then base="origin/$GITHUB_BASE_REF"; fi
          git rev-parse --verify "$base"
          if git cat-file -e "$base:baseline.json" 2>/dev/null; then
            git cat-file --filters "$base:baseline.json" > "$RUNNER_TEMP/baseline.json"
          elif [ -f baseline.json ]; then
            echo "::notice::The base branch has no baseline.json, so this change is compared with its own."
            cp baseline.json "$RUNNER_TEMP/baseline.json"
          else
            echo "::warning::There is no baseline.json, so upgrades are not gated."
          fi
          if ! git diff --quiet "$base" HEAD -- models.toml; then
            echo "# This pull request changes models.toml, which has the budgets" >> "$GITHUB_STEP_SUMMARY"
            git diff "$base" HEAD -- models.toml | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
          fi
      # If a runtime has been upgraded, the baseline's artifacts are timed on its old release.
      - name: Install the baseline's runtimes
        run: |
          python -m venv "$RUNNER_TEMP/old"
          if [ -f "$RUNNER_TEMP/baseline.json" ]; then
            jq -r '.cells[].provenance.libraries | to_entries[] | "\(.key)==\(.value)"' "$RUNNER_TEMP/baseline.json" \
              | sed -nE '/^(onnxruntime|openvino)==/p' | sort -u -t= -k1,1 \
              | xargs "$RUNNER_TEMP/old/bin/pip" install numpy
          fi
      - name: Check the exports
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          # The label accepts only the commit that it is added to. After a push, remove it and add it again.
          ACCEPTED: ${{ github.event.action == 'labeled' && github.event.label.name == 'accept-baseline' }}
        run: |
          options=(--junitxml=reports/junit.xml --benchmark-autosave)
          base="$RUNNER_TEMP/baseline.json"
          if [ -f "$base" ]; then
            options+=(--baseline="$base" --baseline-python="$RUNNER_TEMP/old/bin/python")
          fi
          if [ ! -f "$base" ] || cmp -s "$base" baseline.json; then
            exportgate run "${options[@]}"
            exit
          fi

          echo "# This pull request changes baseline.json" >> "$GITHUB_STEP_SUMMARY"
          echo "Merging it accepts what follows, which is measured against the base branch's baseline." \
            >> "$GITHUB_STEP_SUMMARY"
          if ! exportgate run "${options[@]}" && [ "$ACCEPTED" != true ]; then
            echo "To accept this, add the label accept-baseline to the pull request." | tee -a "$GITHUB_STEP_SUMMARY"
            exit 1
          fi
          # The new baseline must be of this model, and every other check must still pass.
          echo "# Against the new baseline" >> "$GITHUB_STEP_SUMMARY"
          exportgate run --baseline=baseline.json --reuse-verdicts --report=reports/new-baseline
      - name: Gather the proven artifacts
        run: |
          mkdir -p "$RUNNER_TEMP/proven" artifacts
          find artifacts -mindepth 1 -maxdepth 1 -type d ! -name '.*' -exec cp -RL {} "$RUNNER_TEMP/proven" ';'
      # Anyone can download a public repository's artifacts. To upload there, set the variable PUBLISH_MODELS to true.
      - uses: actions/upload-artifact@v4
        if: github.event.repository.private || vars.PUBLISH_MODELS == 'true'
        with:
          name: exportgate-artifacts
          path: ${{ runner.temp }}/proven
          retention-days: 14
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: exportgate-report
          path: reports
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && github.event_name == 'push' }}
        with:
          name: exportgate-saved-run
          path: .benchmarks
          include-hidden-files: true
          if-no-files-found: error

  # Keeps each run of the main branch in the branch exportgate-history, which nothing evicts. To plot them:
  #   git worktree add ../history exportgate-history && exportgate history --benchmark-storage=../history
  # Only this job may write, and it runs none of the project's code.
  history:
    needs: gate
    if: ${{ !cancelled() && github.event_name == 'push' }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: exportgate-saved-run
          path: ${{ runner.temp }}/saved-run
      - name: Add the run to the history
        run: |
          git config user.name exportgate
          git config user.email ""
          if git ls-remote --exit-code --heads origin exportgate-history; then
            git fetch origin exportgate-history
            git switch --force-create exportgate-history FETCH_HEAD
          else
            git switch --orphan exportgate-history
          fi
          cp -R "$RUNNER_TEMP/saved-run/." .
          git add .
          git commit --message "Add the run of $GITHUB_SHA"
          # Another run may have been added meanwhile.
          git push origin exportgate-history \
            || { git pull --rebase origin exportgate-history && git push origin exportgate-history; }
