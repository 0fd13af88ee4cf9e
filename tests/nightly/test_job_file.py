"""Job files, as people write and miswrite them."""

from pathlib import Path

import pytest

from support.nights import HEAD
from support.paths import REPOSITORY
from tilewright.nightly.job_file import read_job
from tilewright.tuner.environment import TargetSpec

MODEL = '[[models]]\npath = "nets/resnet18.onnx"\n'


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return read_job(tmp_path / "job.toml")

    return run


def test_the_smallest_file(read, tmp_path):
    job = read(HEAD + MODEL)
    assert (job.log, job.output) == (tmp_path / "tuning.db", tmp_path / "artifacts")
    assert (job.seconds, job.trials, job.timeout, job.cluster) == (3600, None, 10, None)
    (spec,) = job.library_specs
    assert (spec.library, spec.model) == ("resnet18.so", tmp_path / "nets/resnet18.onnx")
    assert (spec.target, spec.weight, spec.input_shapes) == (TargetSpec(), 1, [{}])
    assert read(HEAD.replace('"tuning', '"sqlite:///tuning') + MODEL) == job


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_as_windows_saves_it(encoding, read):
    text = f'{HEAD}{MODEL}name = "caf\xe9"\n'
    assert read(text.replace("\n", "\r\n"), encoding) == read(text)
    assert read(text.replace("\xe9", "e\u0301")).library_specs[0].library == "caf\xe9.so"


def test_a_comment_in_a_windows_code_page_is_no_mistake(read):
    assert read(f"# caf\xe9\n{HEAD}{MODEL}", "cp1252") == read(HEAD + MODEL)


@pytest.mark.parametrize(("text", "seconds"), [("2h", 7200), ("90 min", 5400), ("1h30m", 5400)])
def test_times(text, seconds, read):
    assert read(HEAD.replace("1h", text) + MODEL).seconds == seconds


def test_samples_are_found_like_other_paths(read, tmp_path):
    (spec,) = read(f"{HEAD}{MODEL}max_error = 0.01\nsamples = 'photos'").library_specs
    assert (spec.max_error, spec.samples) == (0.01, tmp_path / "photos")
    (spec,) = read(f"{HEAD}{MODEL}samples = '~/photos'").library_specs
    assert (spec.max_error, spec.samples) == (None, Path.home() / "photos")


def test_lists_multiply_and_name_the_libraries(read):
    lists = 'targets = ["native", "cuda:sm_90"]\nthreads = 4\nname = "../my net"\n'
    job = read(f'{HEAD}{MODEL}{lists}input_shapes = ["a:[1,3] b:[2]", {{a = [8, 3]}}]')
    assert [spec.library for spec in job.library_specs] == [
        f"_._my_net-{target}-{shape}.so"
        for target in ("native", "cuda_sm_90")
        for shape in ("1x3_2", "8x3")
    ]
    assert (job.library_specs[-1].target, job.library_specs[-1].input_shapes) == (
        TargetSpec("cuda:sm_90", 4),
        [{"a": (8, 3)}],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD.replace("output", "ouput") + MODEL, "Did you mean 'output'"),
        (
            HEAD + MODEL + "target = 'native'",
            "model 1: There is no key 'target'. Did you mean 'targets'",
        ),
        (HEAD + MODEL + "input-shapes = 'x:[1]'", "Did you mean 'input_shapes'"),
        (HEAD + MODEL.replace("models", "model"), "Did you mean 'models'"),
        (HEAD + MODEL.replace("[[models]]", "[models]"), "[[models]]"),
        (HEAD, "[[models]]"),
        (MODEL + HEAD, "above the first [[models]]"),
        (HEAD + "threads = 2\n" + MODEL, "below the [[models]] line"),
        (HEAD.replace('time = "1h"', "") + MODEL, "'time' is missing"),
        (HEAD.replace('"1h"', "1h") + MODEL, "line 3"),
        (HEAD.replace('"1h"', "120") + MODEL, "with no unit"),
        (HEAD.replace('"1h"', '"soon"') + MODEL, "such as 30s"),
        (HEAD.replace('"1h"', "\u201c1h\u201d") + MODEL, "straight quotes"),
        (HEAD + MODEL.replace("nets/", "C:\\Users\\"), "forward slashes"),
        (HEAD.replace("= ", "=\u00a0") + MODEL, "no-break space"),
        (HEAD + "trials = -1\n" + MODEL, "0 or more"),
        (HEAD + MODEL + "threads = '4'", "a whole number"),
        (HEAD + MODEL + "threads = 0", "from 1 to"),
        (HEAD + MODEL + "threads = []", "empty list"),
        (HEAD + MODEL + "weight = 0", "above zero"),
        (HEAD + MODEL + "targets = ['x86_64-v3']", "Did you mean 'x86-64-v3'"),
        (HEAD + MODEL + "input_shapes = [1, 3, 224, 224]", "by name"),
        (HEAD + MODEL + "module_name = 'a-b'", "letters, digits"),
        (HEAD + MODEL + "name = ''", "Fill it in"),
        (HEAD + MODEL + 'name = "a\\u0000"', "null character"),
        (HEAD + MODEL + "name = 5", "name is 5. Give text in quotes"),
        (HEAD + "trials = true\n" + MODEL, "trials is True. Give a whole number"),
        (HEAD + MODEL + "threads = [1, 2.0]", "model 1: threads is 2.0. Give a whole number"),
        (HEAD + MODEL + "threads = [[1]]", "threads is a list. Give a whole number"),
        (HEAD + MODEL + "weight = true", "weight is True. Give a number"),
        (HEAD + MODEL + "weight = inf", "weight is inf. Give a number above zero"),
        (HEAD + MODEL + "weight = nan", "weight is nan. Give a number above zero"),
        (HEAD + MODEL + "max_error = 0.01", "model 1: max_error needs samples"),
        (HEAD + MODEL + "max_error = 1\nsamples = 's'", "Cannot use 1 for max_error"),
        (HEAD + MODEL + "max_error = 0\nsamples = 's'", "leave it out to compute in float32"),
        (HEAD + MODEL + "max_error = nan\nsamples = 's'", "between 0 and 1"),
        (HEAD + MODEL + "max_error = '1%'\nsamples = 's'", "such as 0.01 for 1%"),
        (HEAD + MODEL + "max_error = [0.1, 0.01]", "list the model once for each"),
        (HEAD + MODEL + "samples = ['a.npz']", "samples is a list. Give text in quotes"),
        (HEAD + "max_error = 0.01\n" + MODEL, "below the [[models]] line"),
        (HEAD + MODEL + "winograd = 0", "winograd is 0. Give true or false"),
        (HEAD + MODEL + "machine = {a = 1}", "machine is a table"),
        (HEAD + MODEL + "[[models]]", "model 2: The key 'path' is missing. Add a line such as"),
        (HEAD + "models = ['a.onnx']", "Start each model with a line [[models]]"),
        (HEAD + "timeout = 5\n" + MODEL, 'no unit. Write it as in timeout = "10s"'),
        (HEAD + MODEL * 2, "2 libraries would be called resnet18.so"),
        ("", "is empty"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_gets_one_message_and_nothing_starts(text, message, cli, tmp_path):
    (job := tmp_path / "job.toml").write_text(text, encoding="utf-8")
    done = cli("nightly", job)
    assert (done.code, done.err.count("\n"), "job.toml" in done.err) == (2, 1, True)
    assert message in done.err
    assert list(tmp_path.iterdir()) == [job]


def test_the_example_is_valid():
    assert len(read_job(REPOSITORY / "examples/nightly/nightly.toml").library_specs) == 5
