import json
import sys

from jupyter_client.manager import KernelManager

CELLS = [
    """
import longrein

cartpole = {"env": {"id": "CartPole-v1"}, "algorithm": {"batch_size": 256}, "stop": {"steps": 512}}
longrein.train(cartpole, "in-process")
""",
    """
import threading

def simulator(address):
    spaces = {"observation_space": {"type": "box", "shape": [4]}}
    with longrein.PolicyClient(address, action_space={"type": "discrete", "n": 2}, **spaces) as c:
        for _ in range(64):
            episode = c.start_episode()
            for t in range(8):
                c.log_returns(episode, c.get_action(episode, [t, 0, 0, 0]))
            c.end_episode(episode, [8, 0, 0, 0], truncated=True)

served = {"server": {"port": 0}, "algorithm": {"batch_size": 256}, "stop": {"episodes": 64}}
trainer = longrein.Trainer(served, "served")
threading.Thread(target=simulator, args=[trainer.address]).start()
""",
    "trainer.run()",
    """
runs = [longrein.load_run(name) for name in ("in-process", "served")]
print([run.results["timesteps_total"][-1].as_py() for run in runs], len(runs[1].episodes))
""",
]


def test_training_in_a_jupyter_kernel(tmp_path, monkeypatch):
    spec = tmp_path / "kernels" / "this"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "this"}))
    for name in ("JUPYTER_PATH", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, printed = KernelManager(kernel_name="this", ip="127.0.0.1"), []
    manager.start_kernel(cwd=tmp_path)
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in CELLS:
            reply = client.execute_interactive(
                cell,
                timeout=150,
                output_hook=lambda m: printed.append(m["content"].get("text", "")),
            )
            assert reply["content"]["status"] == "ok", reply["content"]["traceback"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    text = "".join(printed)
    assert "Listening at" in text and "Traceback" not in text
    assert text.endswith("[512, 512] 64\n")
