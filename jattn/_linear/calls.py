"""Reads the arguments of linear attention into a `Recurrence`, and those that say where its states are kept."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn._inputs import arguments, requests
from jattn._inputs.arguments import Shape, Values
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import FORGETS_ALL, DecayForm, Delta, HeadDecay, Rule, TokenGates
from pallas_kernels.problems.state_pool import Checkpoints, StatePool


class Gates(NamedTuple):
    """The arguments that choose the rule, as the caller gave them."""

    decay: Values
    beta: Values | None = None
    weight: Values | None = None
    normalize: bool = False


class Tracked(NamedTuple):
    """Stands in for `checkpoint_at` within the library, for checkpoints that are `tracked`."""

    at: Any


def recurrence(
    q: Values,
    k: Values,
    v: Values,
    gates: Gates,
    q_lens: Values | None,
    cu_seqlens: Values | None,
    scale: ArrayLike | None,
    transposed: bool = False,
    first: str = "q",
) -> Recurrence:
    """`first` is the name of the array that is given as q."""
    q = arguments.activations("q", q, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    k = arguments.activations("k", k, (*q.shape[:-2], "heads", q.shape[-1]), (first, q))
    v = arguments.activations("v", v, (*k.shape[:-2], "heads", "dim"), (first, q))
    arguments.require_heads(q, "k", k.shape[-2], (k.shape[-1], v.shape[-1]))
    arguments.require_heads(v, "k", k.shape[-2], (), "v")
    if k.shape[-2] not in (q.shape[-2], v.shape[-2]):
        raise ValueError(
            f"q or v may have more heads than the {k.shape[-2]} of k, but not both, got {q.shape[-2]} and "
            f"{v.shape[-2]}: that could pair each head of q with one of v, or with all that share its key. "
            "For the first, repeat k to the heads of v"
        )
    normalize = arguments.switch("normalize", gates.normalize)
    return Recurrence(
        q,
        k,
        v,
        _rule(gates, k, v, is_plain=not normalize and k.shape[-2] == v.shape[-2]),
        arguments.scale_for(scale, q.shape[-1]),
        requests.new_tokens((first, q), ("cu_seqlens", cu_seqlens), q_lens),
        normalize=normalize,
        transposed=arguments.switch("transposed", transposed),
    )


def _rule(gates: Gates, k: Array, v: Array, *, is_plain: bool) -> Rule:
    if gates.beta is not None and gates.weight is not None:
        raise ValueError("pass beta for the delta rule, or weight for plain writes, got both")
    by_token = v.shape[:-1]
    shapes = (), by_token[-1:], by_token, (*by_token, k.shape[-1])
    decay = arguments.as_array("decay", gates.decay)
    form: DecayForm = "head" if decay.ndim < 2 else "token" if decay.ndim == len(by_token) else "channel"
    if form == "head":
        decay = arguments.floats("decay", decay, *shapes)
        arguments.require_not_negative("decay", gates.decay, ", since the state is multiplied by exp(-decay)")
    else:
        decay = arguments.floats_as_given("decay", decay, *shapes)
    if gates.beta is not None:
        return Delta(decay, _strength("beta", gates.beta, by_token), form)
    if gates.weight is not None:
        return TokenGates(decay, _strength("weight", gates.weight, by_token), form)
    return HeadDecay(decay) if form == "head" and is_plain else TokenGates(decay, None, form)


def _strength(name: str, value: Values, shape: tuple[int, ...]) -> Array:
    array = arguments.floats_as_given(name, value, (), shape)
    return array if array.ndim else array.__array_namespace__().broadcast_to(array, shape)


def restarting(problem: Recurrence, starts: Array) -> Recurrence:
    """Returns the call in which the state starts from zero at the marked tokens, by a decay that leaves nothing."""
    rule = problem.rule
    is_by_channel = rule.form == "channel"
    decay = jnp.broadcast_to(rule.decay, (1, 1, problem.heads)) if rule.form == "head" else rule.decay
    extra = starts.astype(decay.dtype) * FORGETS_ALL  # a select would lose the batch's sharding on Explicit axes
    decay = (extra[..., None, None] if is_by_channel else extra[..., None]) + decay
    kind = Delta if isinstance(rule, Delta) else TokenGates
    return replace(problem, rule=kind(decay, rule.strength, "channel" if is_by_channel else "token"))


def with_initial(problem: Recurrence, initial_state: Values | None) -> Recurrence:
    if initial_state is None:
        return problem
    return replace(problem, initial=states("initial_state", initial_state, (problem.tokens.count,), problem))


def states(name: str, value: Values, leading: Shape, problem: Recurrence, round_states: bool | None = None) -> Array:
    """An op that has no `round_states` gives None for it."""
    array = arguments.as_array(name, value)
    heads, rows, columns = problem.final_type().shape[1:]
    if rows != columns and array.shape[-3:] == (heads, columns, rows):
        given, wanted = problem.oriented("[dim, value dim]", "[value dim, dim]")[::-1]
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, (*leading, heads, rows, columns)))}], whose states are "
            f"{wanted}, got {list(array.shape)}: for states of {given}, pass transposed={not problem.transposed}"
        )
    return stored(name, array, (*leading, heads, rows, columns), round_states)


def stored(name: str, value: Values, shape: Shape, round_states: bool | None) -> Array:
    array = arguments.typed(name, value, shape)
    if round_states is not None and arguments.switch("round_states", round_states):
        arguments.one_of(name, array.dtype, arguments.FLOATS)
    elif array.dtype != jnp.float32:
        advice = ": 16 bits lose slow decays. To accept that, pass round_states=True"
        is_an_option = round_states is not None and array.dtype in arguments.FLOATS
        raise TypeError(f"{name} must be float32, got {array.dtype}{advice * is_an_option}")
    return array


def state_pool(pool: Array, count: int, slots: Values, has_state: Values | None) -> StatePool:
    flags = None if has_state is None else arguments.flags("has_state", has_state, (count,))
    return StatePool(arguments.integers("slots", slots, (count,)), pool.shape[0], flags)


def with_checkpoints(pool: StatePool, at: Values | Tracked | None, slots: Values | None) -> StatePool:
    if at is None and slots is None:
        return pool
    if at is None or slots is None:
        given, missing = ("checkpoint_slots", "checkpoint_at") if at is None else ("checkpoint_at", "checkpoint_slots")
        raise ValueError(f"{given} needs {missing}, got None")
    count = pool.slots.shape[0]
    places = arguments.integers("checkpoint_at", at.at if isinstance(at, Tracked) else at, (count, "n"), (count,))
    checkpoints = Checkpoints(
        places, arguments.integers("checkpoint_slots", slots, places.shape), isinstance(at, Tracked)
    )
    return replace(pool, checkpoints=checkpoints) if checkpoints.count else pool
