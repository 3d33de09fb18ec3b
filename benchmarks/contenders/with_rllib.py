"""The current RLlib, alone and under Tune's Population Based Training."""

from pathlib import Path

import ray
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.schedulers import PopulationBasedTraining
from work import LR_RANGE, PBT_INTERVAL_BATCHES, Stopwatch, Work, main, report

STEPS = "num_env_steps_sampled_lifetime"


def configure(work: Work) -> PPOConfig:
    """Sampling in the learner's process is the quickest with environments this cheap."""
    return (
        PPOConfig()
        .environment(work.task)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=work.envs)
        .training(
            train_batch_size_per_learner=work.batch,
            minibatch_size=work.minibatch,
            num_epochs=work.epochs,
            lr=work.lr,
        )
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=list(work.hidden)))
        .debugging(seed=work.seed)
    )


def train(work: Work) -> None:
    torch.set_num_threads(1)
    algorithm, stopwatch = configure(work).build_algo(), Stopwatch(work)
    while True:
        stopwatch.lap(algorithm.train()[STEPS])


def population(work: Work) -> None:
    # With a slot for every trial, Tune need not restart them to take turns.
    ray.init(num_cpus=work.trials, include_dashboard=False)
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=PBT_INTERVAL_BATCHES,
        hyperparam_mutations={"lr": tune.loguniform(*LR_RANGE)},
    )
    results = tune.Tuner(
        "PPO",
        param_space=configure(work).training(lr=tune.loguniform(*LR_RANGE)),
        tune_config=tune.TuneConfig(
            metric="env_runners/episode_return_mean",
            mode="max",
            scheduler=scheduler,
            num_samples=work.trials,
        ),
        run_config=tune.RunConfig(
            stop={"training_iteration": work.steps // work.batch},
            storage_path=str(Path.cwd()),
            verbose=0,
        ),
    ).fit()
    if results.errors:
        raise SystemExit(f"a trial failed: {results.errors[0]}")
    report(seconds=work.age(), rate=work.trials * work.steps / work.age())


if __name__ == "__main__":
    main(train, population)
