"""The part of a step that needs whole matrices, wherever their pieces lie."""
