"""Write a network and its tokenizer as a Hugging Face model directory."""

from pathlib import Path
from typing import Any

from unlearn.lm.distributed import DistributedContext
from unlearn.lm.encoding import Encoder
from unlearn.lm.sharded_io import save_sharded_network
from unlearn.lm.sharding import is_network_sharded


def export_network(network: Any, encoder: Encoder, output_directory: Path, context: DistributedContext) -> None:
    """Every rank of `context` must call this. It returns after rank zero has written all files."""
    network.generation_config.eos_token_id = sorted(encoder.stop_ids)
    if is_network_sharded(network):
        save_sharded_network(network, output_directory, context)
    elif context.is_rank_zero:
        network.save_pretrained(output_directory)
    context.run_on_rank_zero(lambda: encoder.tokenizer.save_pretrained(output_directory))
