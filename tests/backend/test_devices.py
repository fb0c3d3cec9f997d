"""What a user is told who asks for a GPU that JAX does not have."""

import platform

import pytest

import leapjet as lj
from leapjet.backend import devices


@pytest.mark.parametrize(
    ("system", "machine", "device", "advice", "wrong"),
    [
        ("Linux", "x86_64", "gpu", "'cuda' extra", "apple"),
        ("Linux", "aarch64", "mps", "GPU of a Mac", "apple"),
        ("Windows", "AMD64", "cuda", "WSL2", "apple"),
        ("Darwin", "arm64", "gpu", "'apple' extra and pass device='mps'", "cuda"),
        ("Darwin", "x86_64", "mps", "built for arm64", "extra"),
    ],
)
def test_the_advice_works_on_the_platform(system, machine, device, advice, wrong, monkeypatch):
    def none(backend):
        raise RuntimeError

    monkeypatch.setattr(devices.jax, "local_devices", none)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(lj.LeapjetError, match=advice) as caught:
        devices.resolve_device(device)
    assert wrong not in str(caught.value)
