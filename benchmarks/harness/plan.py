"""Every row, by group. Rows that name the same job share its measurements."""

from contenders.work import Work
from harness.jobs import Job
from harness.peers import (
    BARE_ECHO,
    BARE_LOOP,
    BARE_PYTHON,
    LONGREIN,
    RLLIB,
    RLLIB_SERVER,
    SB3,
    SBX,
    Contender,
)
from harness.rows import Fixed, Row

BASELINES = (SB3, SBX)
CARTPOLE_32 = Work(envs=32)
SOLVED = 475
SOLVING = Work(envs=16, score=SOLVED)
"""Of 8, 16 and 32 environments, 16 took the least CPU time, for Longrein and for SB3 alike."""


def training(name: str, title: str, work: Work, peers=BASELINES, at_least=2.0, **more) -> Row:
    rivals = [Job(peer, "train", work) for peer in peers]
    if SB3 in peers and (work.task in ("Wide", "Image") or max(work.hidden) > 64):
        two = SB3._replace(name=f"{SB3.name}, 2 threads")
        rivals.append(Job(two, "train", work._replace(threads=2)))
    return Row(name, title, "rate", Job(LONGREIN, "train", work), rivals, at_least, **more)


def bare(name: str, title: str, envs: int, at_least: float, peers=BASELINES) -> Row:
    work = Work(envs=envs)
    return training(name, title, work, peers, at_least, limit=Job(BARE_LOOP, "train", work))


def warm(contender: Contender, work: Work) -> Job:
    """A run to a score, after another has filled the compilation cache."""
    first = None if contender == SB3 else Job(contender, "train", work._replace(score=-1e9))
    return Job(contender, "train", work, needs=first)


def core() -> list[Row]:
    rivals, title = [warm(peer, SOLVING) for peer in BASELINES], "Process start to a mean of 475"
    cold, limit = Job(LONGREIN, "train", SOLVING, cold=True), warm(BARE_LOOP, SOLVING)
    return [
        bare("envs-1", "1 environment", 1, 10),
        bare("envs-8", "8 environments", 8, 4.5),
        bare("envs-32", "32 environments", 32, 3, (*BASELINES, RLLIB)),
        Row("solve", title, "seconds", warm(LONGREIN, SOLVING), rivals, 2.5, limit=limit),
        Row("solve-cold", "The same with a cold compile cache", "seconds", cold, rivals, 1.7),
    ]


def playing(contender: Contender = LONGREIN, **work) -> Job:
    compiled = warm(LONGREIN, Work()).needs if contender.script == LONGREIN.script else None
    return Job(contender, "play", Work(**work), compiled)


def slow_clients(count: int, at_least: float | None) -> Row:
    title, job = f"{count} remote clients, 10 ms a step", playing(clients=count, step_seconds=0.01)
    return Row(f"clients-{count}", title, "rate", job, Fixed("the ceiling", 100 * count), at_least)


def clients() -> list[Row]:
    remote, local = playing(), playing(transport="local")
    rllib, rllib_local = [playing(RLLIB_SERVER)], [playing(RLLIB_SERVER, transport="local")]
    learning = playing(transport="local", score=SOLVED)
    learning_remote = [playing(LONGREIN._replace(name="remote mode"), score=SOLVED)]
    echo, two_ms, one = [playing(BARE_ECHO)], Fixed("the limit", 2000), Fixed("the limit", 1)
    return [
        Row("remote", "One remote client, training on", "rate", remote, rllib, 40),
        Row("remote-median", "Its median round trip", "median_us", remote, echo, within=1.6),
        Row("remote-p99", "Its 99th percentile", "p99_us", remote, two_ms, within=1),
        Row("local", "One local client, training on", "rate", local, rllib_local, 20),
        Row("local-dropped", "Its dropped steps", "dropped_percent", local, one, within=1),
        Row("local-steps", "Its steps to 475", "steps", learning, learning_remote, within=1.3),
        Row("http", "One client over HTTP and JSON", "rate", playing(transport="http"), rllib, 2),
        slow_clients(64, 0.9),
    ]


def start_up() -> list[Row]:
    def starting(command: str, contender: Contender = LONGREIN) -> Job:
        script = contender._replace(script="start_up")
        return Job(script, "start", Work(task=command))

    client, rllib = starting("client"), [starting("rllib-client", RLLIB_SERVER)]
    numpy = [starting("numpy", BARE_PYTHON)]
    return [
        Row("import", "Importing the client", "seconds", client, rllib, 10),
        Row("import-memory", "Its memory", "megabytes", client, rllib, 5),
        Row("help", "`longrein --help`", "seconds", starting("help"), numpy, within=5),
        Row(
            "mistake", "A mistake in the settings", "seconds", starting("mistake"), numpy, within=5
        ),
    ]


def populations() -> list[Row]:
    work = Work(envs=16)
    first = Job(LONGREIN, "population", work._replace(steps=2 * work.batch))
    four = Job(LONGREIN, "population", work, first, weigh=True)
    many = four._replace(work=work._replace(trials=32), patience=120)
    tune = [
        Job(RLLIB._replace(name="Tune with RLlib"), "population", work, weigh=True, patience=200)
    ]
    fewer = [four._replace(contender=LONGREIN._replace(name="4 trials"))]
    return [
        Row("pbt", "PBT, 4 trials × 41k steps, from process start", "seconds", four, tune, 10),
        Row("pbt-memory", "Its memory", "megabytes", four, tune, 2),
        Row("pbt-32", "PBT, 32 trials, in total", "rate", many, fewer, 1),
        Row("pbt-32-memory", "Its memory", "megabytes", many, Fixed("the limit", 2000), within=1),
    ]


def reporting() -> list[Row]:
    recorded = Work(task="Measured", envs=32, extra="record")
    plain = [Job(LONGREIN._replace(name="without"), "train", CARTPOLE_32)]
    recording = Job(LONGREIN, "solve", recorded._replace(steps=200_000))
    reading, million = Job(LONGREIN, "read", recorded, recording), Fixed("the target", 1_000_000)
    heavy = Work("Heavy", episodes=32, workers=1)

    def evaluating(contender: Contender, work: Work) -> Job:
        trainer = SB3 if contender == SB3 else LONGREIN
        return Job(contender, "evaluate", work, Job(trainer, "solve", SOLVING))

    ours, theirs = (evaluating(contender, Work(envs=8)) for contender in (LONGREIN, SB3))
    spread = evaluating(LONGREIN, Work(envs=4, workers=2))
    one = evaluating(LONGREIN._replace(name="1 worker"), heavy)
    two = evaluating(LONGREIN, heavy._replace(workers=2))
    title = "32 environments, recorded, with five metrics a step"
    return [
        Row("record", title, "rate", Job(LONGREIN, "train", recorded), plain, 0.75),
        Row("read", "Reading the recording back", "rate", reading, million, 1),
        Row("evaluate", "200 evaluation episodes, 8 environments", "rate", ours, [theirs], 3),
        Row("evaluate-2", "The same, with the 8 on 2 workers", "rate", spread, [theirs], 3),
        Row("evaluate-heavy", "Evaluating a heavy environment, 2 workers", "rate", two, [one], 1.7),
    ]


DQN = Work(algorithm="dqn", hidden=(256, 256), batch=64, minibatch=128, updates=16)
SAC = Work("Pendulum-v1", "sac", hidden=(256, 256), batch=8, minibatch=256, updates=8)
CNN = Work("Image", envs=16, batch=256, minibatch=128, epochs=2, lr=3e-4)


def algorithms() -> list[Row]:
    return [
        training("dqn", "DQN, 256×256", DQN, [SB3], 3),
        training("dqn-sbx", "DQN, against SBX", DQN, [SBX], 1.5),
        training("sac", "SAC on Pendulum, 256×256", SAC, [SB3], 3),
        training("sac-sbx", "SAC, against SBX", SAC, [SBX], 1.5),
        training("cnn", "PPO with a CNN on 84×84 images", CNN, [SB3], 1),
    ]


def scores() -> list[Row]:
    def racing(name: str, title: str, work: Work, peers=BASELINES) -> Row:
        work = work._replace(threads=2)
        ours, *rivals = (Job(each, "train", work, patience=60) for each in (LONGREIN, *peers))
        return Row(name, title, "seconds", ours, rivals)

    dqn = Work(algorithm="dqn", tuned=True, score=SOLVED)
    sac = Work("Pendulum-v1", "sac", tuned=True, score=-200)
    return [
        racing("dqn-score", "DQN, process start to 475", dqn),
        racing("sac-score", "SAC, process start to −200 on Pendulum", sac),
        racing("cnn-score", "CNN, process start to 90 of 100", CNN._replace(score=90), [SB3]),
    ]


def sizes() -> list[Row]:
    def with_extra(extra: str, title: str) -> Row:
        row = training(extra, f"32 environments, {title}", CARTPOLE_32)
        return row._replace(ours=Job(LONGREIN, "train", CARTPOLE_32._replace(extra=extra)))

    crowd = Work("Crowd", batch=4000, minibatch=250)
    wide = Work(envs=32, hidden=(512, 512), batch=1024, epochs=4)
    recurrent = Work(envs=32, recurrent=True, batch=1024, epochs=4)
    return [
        training("envs-256", "256 environments", Work(envs=256)),
        training("agents-1000", "1,000 agents (agents' steps)", crowd),
        training("floats-1000", "1,000-float observations", Work("Wide", envs=32)),
        training("nested", "Nested observations", Work("Nested", envs=32), [SB3]),
        training("wide", "512×512 networks", wide),
        training("recurrent", "Recurrent networks", recurrent, [SB3]),
        with_extra("callbacks", "a callback on every step"),
        with_extra("checkpoints", "a checkpoint every iteration"),
        slow_clients(200, None),
    ]


GROUPS = {
    group.__name__.replace("_", "-"): group()
    for group in (core, clients, start_up, populations, reporting, algorithms, sizes, scores)
}
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}
