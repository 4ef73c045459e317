"""Type inference and checking.

`check.py` is the way in. A module whose types all follow from its parameters', as in HLO, goes straight
to `checker.py`. Any other is first inferred in the manner of Hindley and Milner:

- `bodies.py` gives each node a type variable and a constraint, which is the type rule of its op;
- `solver.py` applies each constraint once enough is known, by way of `unification.py`;
- `inference.py` does that for each function, callees first, and generalises what stays unknown;
- `elaboration.py` monomorphises the generic functions, and expands surface ops to primitives.

A call is checked too, when it is made:

- `arguments.py` checks each argument against the type of its parameter, and converts it;
- `shapes.py` solves for the symbolic sizes, from the shapes of the arguments.
"""
