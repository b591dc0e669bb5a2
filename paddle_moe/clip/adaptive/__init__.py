"""The state of the adaptive rules, and AdaGC's numbering of whole tensors."""
