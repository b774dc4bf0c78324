"""Everything that a run shows or saves of its results. All of it is built from what pytest's test reports carry.

The data:
    cell.py                `CellReport` and `Report`, which every view reads
    results.py             gathers test reports into cells
    outcome_json.py        an outcome as JSON
    report_json.py         report.json
    shards.py              `exportgate merge`

The views:
    terminal.py            the end of a run, which screen.py fits to the terminal's width
    markdown.py            summary.md
    page.py                index.html, with page_charts.py for what it plots and charts.py for the geometry
    writing.py             writes those files
    card.py                the verdict in an artifact's model card
    listing.py             `exportgate list`

What the views share:
    headline.py            whether the run passed
    causes.py              what is wrong, with each cause once
    grid.py                the table of results
    notes.py               the scores and remarks below it, with upgrade_text.py for what changed since the baseline
    recommendation.py      which artifact to ship
    key_figures.py         a cell's quality, speed and size
    score_text.py          a quality check's intervals and worst passages
    label_table.py         the scores against the user's labels, side by side
    link.py                why the link does not lead to this run's build
    metric_words.py        metrics' names as people write them
    formatting.py          numbers and columns as text

Across runs:
    baseline.py            the baseline's file, with baseline_answers.py for its answers and baseline_migration.py
    history.py             `exportgate history`, with series.py for finding its steps

The HTML itself is in templates/. To show something new of a cell, put it in the cell's `about` or in an
outcome's `details`. Both are saved in report.json, and every view can read them.
"""
