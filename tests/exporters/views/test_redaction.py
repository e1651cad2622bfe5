"""`web.hide_log_text`: a marked text in every input, and a search of every output."""

import json

from agent.collect.runner.health import Health
from exporters.prometheus.scrape import Scraper
from exporters.views.query import Query
from exporters.views.redaction import redacted
from exporters.views.words.messages import digest_of, message_of
from exporters.web.pages.render import job_page, overview_page
from tests.support import scenes
from tests.support.pages import views
from tests.support.runs import page_of

MARK = "MARKEDTEXT"


def outputs(rig, *, hide):
    api, shown = views(rig, hide=hide), redacted if hide else lambda value: value
    jobs = [api.job(job.source, job.job_id) for job in rig.jobs.values()]
    runs = [api.run(job["source"], job["run_id"]) for job in jobs]
    waiting, _ = rig.engine.waiting_notifications(scenes.EVERYTHING.receiver, rig.now)
    events = list(map(shown, waiting.values()))
    scraper = Scraper(200_000, hide_log_text=hide)
    return {
        "jobs": json.dumps([jobs, api.jobs(Query()), api.status()]),
        "runs": json.dumps(runs),
        "job pages": [job_page(job.typed) for job in jobs],
        "run pages": [page_of(rig, run["run_id"], hide=hide) for run in runs],
        "overview": overview_page(api.status().typed, api.jobs(Query()).typed, Query()),
        "metrics": scraper.scrape(rig.engine.snapshot, Health(), rig.now),
        "messages": [message_of(each, None, api.reader) for each in events],
        "digest": digest_of(events, None, 10**6),
        "spans": list(map(shown, rig.spans())),
    }


def test_every_output_quotes_the_log_unless_that_is_hidden():
    rig = scenes.troubled(MARK)
    rig.wait(3600)
    rig.observe(completes="jobs")

    shown, hidden = outputs(rig, hide=False), outputs(rig, hide=True)

    assert [name for name, output in shown.items() if MARK not in str(output)] == []
    assert [name for name, output in hidden.items() if MARK in str(output)] == []
