"""Provides fused versions of Paddle's SGD, Adam and AdamW, and Muon and DistributedOptimizer.

`SGD`, `Adam` and `AdamW` subclass Paddle's, and a `state_dict` loads both ways in the middle of a
run. With our clip, a step makes one pass for the norm and one for the update, over all groups, and
does not write the gradients. On a GPU, a non-finite step or a `GradScaler`'s overflow is skipped on
the device, bias correction included. Any other clip is called group by group, as Paddle calls it.

**Mixed precision.** bf16 and fp16 weights get fp32 master weights and moments, unless you pass
`multi_precision=False`.

- If you overwrite a weight, by `set_value`, `set_state_dict` or in place, the next step starts from
  the new value. Each step resets a master weight that no longer rounds to its weight.
- If you cast the model, the moments stay, and master weights are dropped or made from the weights.
  For DistTensors, such a cast raises an error.
- State that was saved with another `multi_precision` loads. Missing master weights start from the
  weights.
- A parameter's `main_grad` is used wherever it is set. `clear_grad` clears it, and a `GradScaler`
  unscales it.
- A step or a checkpoint may be inside `auto_cast`, and no call changes Paddle's global AMP state.
  With `master_grad=True` in `amp.decorate`, gradients accumulate in fp32.

**Other differences from Paddle's optimizers.**

- bf16, fp16, master weights and `lr_ratio` all work on the CPU.
- `parameters` may be empty, and so may the first group.
- A parameter that is listed twice is stepped once. Two that share memory raise an error.
- A group's options still apply where `MixPrecisionOptimizer` or fleet hands over all groups as one
  list.
- With an `epsilon` over 1e-10, moments under 1e-38 become zero, since subnormal numbers are slow.
- The powers of the betas are on the weight's device, and never in bf16 or fp16. Other state stays
  where you put it.
- After `copy.deepcopy((model, optimizer))`, the copy keeps its state and takes the same next step.
- Capturing a step or our clip in a CUDA graph raises an error, since a replay would read tables
  that have been freed.
- A subclass may override `step`, or Paddle's hooks for the update, such as `_append_optimize_op`.
  An override that the fused step would not call raises an error.

**Slower cases.** In these, the clip scales the gradients in place, and waits once for a GPU.

- For DistTensors, a strided weight or `main_grad`, a regularizer of your own, or a subclass with
  Paddle's hooks, Paddle prepares each tensor, and one fused update follows.
- State or gradients that are offloaded to the host are copied to the GPU one parameter at a time,
  and the state is copied back. All gradients of one clip must be on one device.
- Through a wrapper such as `MixPrecisionOptimizer`, there is one norm, and one fused update for
  each group.
- Sparse gradients go to Paddle's kernels, and raise an error with `lr_ratio`. Paddle's AdamW kernel
  misreads them, so `AdamW` makes them dense, or with `lazy_mode` applies the decay itself and then
  uses Paddle's Adam.

**Static (PIR) programs** get one registered operator for each parameter. Paddle's own operator
takes its place for a 0-d parameter, for betas that are tensors, and for state that is sharded more
finely than its parameter.
"""

from paddle_moe.optimizer.distributed import DistributedOptimizer
from paddle_moe.optimizer.drop_ins import SGD, Adam, AdamW
from paddle_moe.optimizer.muon.optimizer import Muon

__all__ = ["SGD", "Adam", "AdamW", "DistributedOptimizer", "Muon"]
