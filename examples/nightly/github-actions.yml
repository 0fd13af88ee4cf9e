# Save as .github/workflows/nightly.yml in the repository that has nightly.toml and the models.
# GitHub's own runners vary in CPU and are shared, so use one of yours, with Tilewright installed.
name: Nightly tuning

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

concurrency: nightly-tuning

permissions:
  contents: read

jobs:
  tune:
    runs-on: self-hosted
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      # The log and what is published have to outlive the checkout.
      - uses: actions/cache/restore@v4
        with:
          path: |
            tuning.db
            artifacts
          key: tuning-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: tuning-
      - run: rm -f artifacts/summary.md  # so that a job that dies does not show the last one's
      # With exec, a cancellation reaches the job itself.
      - run: exec tilewright nightly nightly.toml
      - if: always()
        run: cat artifacts/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: |
            tuning.db
            artifacts
          key: tuning-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: libraries
          path: |
            artifacts/current/
            artifacts/summary.*
            artifacts/report.html
