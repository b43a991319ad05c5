"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347) for one policy.

Read `algorithm.py` first. Each step in it has a file of its own:

    rollout.py       act in the environments, and ask the critic for values
    normalisers.py   scale rewards and observations
    gae.py           turn rewards and values into advantages
    update.py        epochs of gradient steps on minibatches (minibatches.py)
    loss.py          the loss of one minibatch, around a policy objective (objectives.py)
    schedules.py     how the learning rate and the KL penalty move
    extension.py     what a user's additions are given

`learner.py` holds what is fixed about a policy, and `state.py` what changes.

A *row* is one agent in one environment. A *member* is one whole training run, such as one seed of a
sweep: members are added by `vmap`, so nothing here sees more than one.

Functions from `kernels` give the result that their name says, and exist only for speed.
`axis_name` matters only where environments are split over devices, and is otherwise empty.
"""
