"""Builds jobs that read only files in the image, and reads their status conditions."""

from tests.harness.job import Job


def make_quick_job(name="quick", settings=None):
    """Returns a job of 50 steps of a linear model on Fashion-MNIST's test set."""
    example = Job.load_example("fashion-mlp")
    job = example.with_settings(
        {
            "model.layers": [{"type": "flatten"}, {"type": "linear", "units": 10}],
            "data.train": example.get("data.validation"),
            "training.steps": 50,
            "training.schedule": None,
        }
    )
    return Job({**job.manifest, "metadata": {"name": name}}).with_settings(settings or {})


def get_reason(status):
    return status["conditions"][0]["reason"]


def get_message(status):
    return status["conditions"][0]["message"]
