"""The contract, slot by slot, in NumPy. It shares no code with the package."""

import numpy as np
import torch


def to_numpy(tensor, dtype):
    return None if tensor is None else tensor.detach().cpu().double().numpy().astype(dtype)


def round_to(values, dtype):
    """fp32 to `dtype`, to nearest even, without torch's conversion."""
    if dtype == torch.float16:
        return torch.from_numpy(values.astype(np.float16))
    if dtype == torch.bfloat16:
        bits = values.view(np.uint32).astype(np.uint64)
        rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return torch.from_numpy(rounded.astype(np.uint16).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


@np.errstate(all="ignore")
def evaluate(
    precision,
    expanded_x,
    expanded_row_idx,
    x1=None,
    x2=None,
    bias=None,
    scales=None,
    expert_idx=None,
    drop_pad_mode=0,
    k=None,
    num_valid_rows=None,
    routed_scale=None,
    x1_gate=None,
    x1_factor=None,
    special_experts=None,
    expert_map=None,
    expert_norm=None,
    magnitudes=False,
):
    """The (N, H) result, with every step rounded to `precision`. Or the sum of its terms' `magnitudes`."""
    by_column = drop_pad_mode in (0, 1)
    if scales is not None:
        k = scales.shape[1]
    elif expanded_row_idx.dim() == 2:
        k = expanded_row_idx.shape[0 if by_column else 1]
    k = k or 1
    index = expanded_row_idx.flatten().tolist()
    num_tokens, hidden = len(index) // k, expanded_x.shape[-1]
    rows = to_numpy(expanded_x.flatten(0, -2), precision)
    x1, x2, bias, scales = (to_numpy(tensor, precision) for tensor in (x1, x2, bias, scales))
    experts = None if expert_idx is None else expert_idx.tolist()

    if isinstance(x1_gate, tuple):
        x1_gate = x1_gate.hidden.double() @ x1_gate.weight.double().flatten()
    if x1_gate is not None:
        x1_factor = torch.sigmoid(x1_gate.double())
    if x1_factor is not None:
        x1 = x1 * to_numpy(x1_factor, precision).reshape(-1, 1)
    if routed_scale is not None:
        scales = (np.ones((num_tokens, k), precision) if scales is None else scales) * precision(
            np.float32(routed_scale)
        )

    norm_weight = expert_norm and to_numpy(expert_norm.weight, precision)
    per_expert = norm_weight is not None and norm_weight.ndim == 2
    size = abs if magnitudes else np.positive

    def normalized(value, expert):
        """Without `round_rows`: a bound allows for that."""
        gain = (
            1
            if norm_weight is None
            else (norm_weight[expert] if per_expert else norm_weight) + expert_norm.weight_offset
        )
        before, after = (gain, 1) if expert_norm.weight_first else (1, gain)
        return value * before / np.sqrt(np.mean((value * before) ** 2) + expert_norm.eps) * after

    def is_special(kind, expert):
        bounds = getattr(special_experts, kind, None)
        if kind == "zero" and bounds is not None and bounds[1] is None:
            return expert >= bounds[0]
        return bounds is not None and bounds[0] <= expert < bounds[1]

    result = np.zeros((num_tokens, hidden), precision)
    for i in range(num_tokens):
        for skip in (x1, x2):
            if skip is not None:
                result[i] += size(skip[i])
        for slot in range(k):
            row = index[slot * num_tokens + i if by_column else i * k + slot]
            expert = experts and experts[i][slot]
            has_bias = bias is not None and 0 <= expert < len(bias)
            if is_special("zero", expert):
                continue
            if is_special("copy", expert):
                value = to_numpy(special_experts.x[i], precision)
            elif is_special("constant", expert):
                c = expert - special_experts.constant[0]
                parts = special_experts.alpha1[c], special_experts.x[i], special_experts.alpha2[c], special_experts.v[c]
                alpha1, x, alpha2, v = (to_numpy(part, precision) for part in parts)
                value = alpha1 * x + alpha2 * v
            elif row == -1 or (experts and expert < 0) or (num_valid_rows is not None and row >= int(num_valid_rows)):
                continue
            elif expert_map is not None and not 0 <= expert < len(expert_map):
                result[i] = np.nan
                continue
            else:
                if expert_map is not None and (expert := int(expert_map[expert])) < 0:
                    continue
                has_bias = bias is not None and 0 <= expert < len(bias)
                lacks_weight = per_expert and not 0 <= expert < len(norm_weight)
                if not 0 <= row < len(rows) or (bias is not None and not has_bias) or lacks_weight:
                    result[i] = np.nan
                    continue
                value = rows[row]
            if has_bias:
                value = value + bias[expert]
            if expert_norm is not None:
                value = normalized(value, expert)
            result[i] += size(value if scales is None else value * scales[i, slot])
    return result


def with_index(call):
    """The arguments of moe_sum, as those of moe_finalize_routing."""
    call = dict(call)
    x = call.pop("x")
    index = torch.arange(x.shape[0] * x.shape[1]).view(x.shape[:2])
    return call | {"expanded_x": x, "expanded_row_idx": index, "drop_pad_mode": 3}


@np.errstate(all="ignore")
def expected(out_dtype=None, **call):
    call = with_index(call) if "x" in call else call
    return round_to(evaluate(np.float32, **call), out_dtype or call["expanded_x"].dtype)


def assert_same(result, wanted):
    """Equal bits, apart from the sign of a zero and the payload of a NaN."""
    torch.testing.assert_close(result.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)
