def per_agent(trial, evaluator):
    report = evaluator.run(
        cases=[0, 1, 2],
        episodes=5,
        setup=lambda env, case: env.unwrapped.test_agent(case),
        collect=lambda env: env.unwrapped.stats,
    )
    return report.summary()
