"""A GPT-2 written for speed under torch.compile: fused attention and a padded vocabulary."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from tests.harness.job import Json

# A GEMM dimension that is not a multiple of 8 cannot use the fast tensor-core kernels.
VOCABULARY_ALIGNMENT = 128
# The softmax of this logit underflows to zero. Unlike -inf, it cannot produce a NaN.
_PADDING_LOGIT = -1e4
_INITIAL_STDDEV = 0.02
_TRANSFORMERS_NAMES = {
    "ln_1": "attention_norm",
    "attn.c_attn": "qkv",
    "attn.c_proj": "attention_output",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp_input",
    "mlp.c_proj": "mlp_output",
}


class Block(nn.Module):
    def __init__(self, width: int, head_count: int, layer_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_input = nn.Linear(width, 4 * width)
        self.mlp_output = nn.Linear(4 * width, width)
        for linear in (self.qkv, self.attention_output, self.mlp_input, self.mlp_output):
            is_residual = linear in (self.attention_output, self.mlp_output)
            divisor = math.sqrt(2 * layer_count) if is_residual else 1
            nn.init.normal_(linear.weight, std=_INITIAL_STDDEV / divisor)
            nn.init.zeros_(linear.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        batch_size, length, width = hidden.shape
        query, key, value = (
            projection.view(batch_size, length, self.head_count, -1).transpose(1, 2)
            for projection in self.qkv(self.attention_norm(hidden)).split(width, dim=2)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_output(attended.transpose(1, 2).reshape(hidden.shape))
        activations = functional.gelu(self.mlp_input(self.mlp_norm(hidden)), approximate="tanh")
        output: Tensor = hidden + self.mlp_output(activations)
        return output


class TunedGpt2(nn.Module):
    """`forward` returns the loss, so that torch.compile fuses the cross-entropy with its casts."""

    def __init__(self, sizes: Json, uses_bf16: bool) -> None:
        super().__init__()
        width, layer_count = sizes["width"], sizes["layers"]
        self.uses_bf16 = uses_bf16
        self.vocabulary_size = sizes["vocabulary"]
        padded_size = VOCABULARY_ALIGNMENT * math.ceil(self.vocabulary_size / VOCABULARY_ALIGNMENT)
        self.token_embedding = nn.Embedding(padded_size, width)
        self.position_embedding = nn.Embedding(sizes["context"], width)
        self.blocks = nn.ModuleList(
            Block(width, sizes["heads"], layer_count) for _ in range(layer_count)
        )
        self.final_norm = nn.LayerNorm(width)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=_INITIAL_STDDEV)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.uses_bf16):
            hidden = self.token_embedding(tokens) + self.position_embedding.weight
            for block in self.blocks:
                hidden = block(hidden)
            hidden = self.final_norm(hidden).flatten(0, 1)
            logits = functional.linear(hidden, self.token_embedding.weight)
        # Masking the padding, rather than slicing it off, keeps the rows of the gradient aligned.
        is_padding = torch.arange(logits.shape[1], device=logits.device) >= self.vocabulary_size
        logits = logits.float().masked_fill(is_padding, _PADDING_LOGIT)
        return functional.cross_entropy(logits, labels.flatten())

    @torch.no_grad()
    def load_transformers_state(self, state: Mapping[str, Tensor]) -> None:
        """Copies the weights from the state_dict of a transformers.GPT2LMHeadModel."""
        self.token_embedding.weight[: self.vocabulary_size] = state["transformer.wte.weight"]
        context = self.position_embedding.num_embeddings
        self.position_embedding.weight.copy_(state["transformer.wpe.weight"][:context])
        modules: dict[str, nn.Module] = {"ln_f": self.final_norm}
        for index, block in enumerate(self.blocks):
            modules |= {
                f"h.{index}.{source}": block.get_submodule(destination)
                for source, destination in _TRANSFORMERS_NAMES.items()
            }
        for name, module in modules.items():
            weight, bias = (state[f"transformer.{name}.{kind}"] for kind in ("weight", "bias"))
            # The Conv1D of transformers stores the transpose of nn.Linear's weight.
            module.load_state_dict({"weight": weight.t(), "bias": bias})
