"""Why gradients cannot be used, in the words of the errors."""

CREATE_GRAPH = (
    "create_graph=True cannot be used with loss scaling, because the second derivatives would stay scaled. "
    "Use dtype=torch.bfloat16 or loss_scale=1; for a gradient penalty, call torch.autograd.grad on the "
    "unscaled output."
)
CLOSURE = (
    "A closure cannot be used with loss scaling. Call optimizer.backward(loss) and then step(), or turn "
    "scaling off with dtype=torch.bfloat16 or loss_scale=1."
)
SCALED_TWICE = (
    "This loss has already been through optimizer.scale(), and would be scaled twice. Write "
    "optimizer.backward(loss) or optimizer.scale(loss).backward(), not both."
)
PLAIN_PASS = (
    "Some gradients come from a plain backward pass, so they do not carry the loss scale. Call "
    "optimizer.backward(loss) in place of loss.backward(), or optimizer.scale(loss).backward(). If they are "
    "not wanted, call zero_grad() after that pass. For a loss that runs backward passes of its own, turn "
    "scaling off with dtype=torch.bfloat16. In a pipeline, pass stage_group."
)
NO_PASS = (
    "The model has gradients, but optimizer.backward(loss) has not run since the last step() or zero_grad(), "
    "so they do not carry the loss scale. Call optimizer.backward(loss) before each step(). In a CUDA graph, "
    "capture step() together with backward()."
)
ANOTHERS_SCALE = (
    "These parameters have gradients from another AmpOptimizer's backward(), which carry its loss scale. If "
    "they are not wanted, call zero_grad() just before this optimizer's backward(). To train several "
    "optimizers on one loss, wrap them together: AmpOptimizer([first, second], model)."
)
EDITED_WHILE_SCALED = (
    "Gradients were changed while still multiplied by the loss scale, for example by torch's clip, so the "
    "update would be wrong. Clip with max_grad_norm= or optimizer.clip_grad_norm_(), or call "
    "optimizer.unscale_(weights=True) before the edit. After an edit that is right at any scale, such as a "
    "mask or a constant factor, call optimizer.accept_gradient_edits(). zero_grad() drops the gradients."
)
EDITED_BESIDE_MASTER = (
    "A half weight's gradient was changed after unscale_(), but it still carries the loss scale: the "
    "true one is on its fp32 master. Edit the gradients on optimizer.param_groups, or call "
    "optimizer.unscale_(weights=True) before the edit. zero_grad() drops the gradients."
)
EDITED_TWICE = (
    "The same gradient was changed both on a half weight and on its fp32 master, in an order that is not "
    "known. Edit only one of them, or call optimizer.unscale_(weights=True) between the two edits. "
    "zero_grad() drops the gradients."
)
MASTER_READ = (
    "The .grad of an fp32 master in optimizer.param_groups was used, but the gradients are still on the "
    "model, multiplied by the loss scale. Call optimizer.unscale_() first, or clip with max_grad_norm= or "
    "optimizer.clip_grad_norm_()."
)
FAILED_PASS = (
    "An earlier backward pass raised an error after it had added some of its gradients. Call zero_grad(), "
    "and run the step's backward passes again."
)
FAILED_STEP = (
    "An earlier step() raised an error after it had begun to change the weights or the optimizer's state, so "
    "trying it again would apply a part of the update twice. Call zero_grad() and go on with the next batch, "
    "or load a checkpoint."
)
