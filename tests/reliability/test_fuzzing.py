"""benchmarks/fuzz_inputs.py runs the same for longer. The pickle reader's are in tests/rllib."""

from reliability.fuzzing import fuzz_decoders, fuzz_service, fuzz_settings


def test_the_decoders():
    outcomes = fuzz_decoders(10_000, 0)
    assert min(outcomes["accepted"], outcomes["refused"]) > 200


def test_the_service(run):
    outcomes = fuzz_service(4000, 0, run)
    assert min(outcomes["accepted"], outcomes["refused"]) > 500


def test_the_settings(tmp_path):
    outcomes = fuzz_settings(1000, 0, tmp_path)
    assert min(outcomes["accepted"], outcomes["refused"]) > 50
