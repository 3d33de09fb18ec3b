"""A limit: PPO in JAX with no bookkeeping and no logs, collecting and learning in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tasks
from work import Stopwatch, Work, main, recent_mean

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def network(draws, sizes, last_scale):
    scales = [1.0] * (len(sizes) - 2) + [last_scale]
    return [
        (np.float32(draws.normal(0, scale / rows**0.5, (rows, columns))), np.zeros(columns, "f"))
        for rows, columns, scale in zip(sizes, sizes[1:], scales)
    ]


def forward(layers, x, tanh=jnp.tanh):
    for weight, bias in layers[:-1]:
        x = tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_probability(actor, observations, actions):
    logits = jax.nn.log_softmax(forward(actor, observations))
    return jnp.take_along_axis(logits, actions[:, None], 1)[:, 0]


def loss(weights, observations, actions, old_logp, advantages, targets):
    actor, critic = weights
    ratio = jnp.exp(log_probability(actor, observations, actions) - old_logp)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return 0.5 * jnp.mean((forward(critic, observations)[:, 0] - targets) ** 2) - gain.mean()


def learner(optimiser):
    @jax.jit
    def update(weights, moments, order, observations, actions, rewards, following, alive, going):
        values = forward(weights[1], observations)[..., 0]
        errors = rewards + GAMMA * alive * forward(weights[1], following)[..., 0] - values

        def backwards(later, now):
            advantage = now[0] + GAMMA * LAMBDA * now[1] * later
            return advantage, advantage

        _, advantages = jax.lax.scan(backwards, errors[0] * 0, (errors, going), reverse=True)
        observations, actions = observations.reshape(actions.size, -1), actions.ravel()
        old_logp = log_probability(weights[0], observations, actions)
        batch = observations, actions, old_logp, advantages.ravel(), (advantages + values).ravel()

        def descend(carried, rows):
            weights, moments = carried
            gradients = jax.grad(loss)(weights, *(column[rows] for column in batch))
            change, moments = optimiser.update(gradients, moments)
            return (optax.apply_updates(weights, change), moments), None

        return jax.lax.scan(descend, (weights, moments), order)[0]

    return update


def train(work: Work) -> None:
    draws, stopwatch = np.random.default_rng(work.seed), Stopwatch(work)
    envs = [tasks.make(work.task) for _ in range(work.envs)]
    current = np.array([env.reset(seed=int(draws.integers(2**31)))[0] for env in envs])
    sizes, choices = [current.shape[1], *work.hidden], int(envs[0].action_space.n)
    weights = network(draws, [*sizes, choices], 0.01), network(draws, [*sizes, 1], 1.0)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(work.lr))
    moments, update = jax.jit(optimiser.init)(weights), learner(optimiser)
    shape, running, finished = (work.batch // work.envs, work.envs), [0.0] * work.envs, []
    for steps in range(work.batch, 10**9, work.batch):
        actor = jax.device_get(weights[0])
        observations, following = np.empty((2, *shape, sizes[0]), np.float32)
        actions, outcomes = np.empty(shape, np.int32), []
        for t, noise in enumerate(draws.gumbel(size=(*shape, choices))):
            observations[t] = current
            actions[t] = (forward(actor, current, np.tanh) + noise).argmax(1)
            for index, action in enumerate(actions[t].tolist()):
                seen, reward, terminated, truncated, _ = envs[index].step(action)
                following[t, index] = seen
                outcomes.append((reward, not terminated, not (terminated or truncated)))
                running[index] += reward
                if terminated or truncated:
                    finished.append(running[index])
                    seen, running[index] = envs[index].reset()[0], 0.0
                current[index] = seen
        rewards, alive, going = np.array(outcomes, np.float32).T.reshape(3, *shape)
        order = draws.permuted(np.tile(np.arange(work.batch), (work.epochs, 1)), axis=1)
        batch = observations, actions, rewards, following, alive, going
        weights, moments = update(weights, moments, order.reshape(-1, work.minibatch), *batch)
        jax.block_until_ready(weights)
        stopwatch.lap(steps, recent_mean(finished))


if __name__ == "__main__":
    main(train)
