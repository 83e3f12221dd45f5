"""The ways to make a candidate smaller.

A pass is a function of a `Search`. It proposes candidates in a fixed order to `Search.adopt_first` or
`Search.drop`, and never judges one itself. Each candidate must be smaller by `Step.size`, or the search would
not end. One with new values or shapes goes through `variant`, which refuses those that are invalid or raise a
new question. To add a pass, write the function and list it in `reduce/shrink.py`.
"""
