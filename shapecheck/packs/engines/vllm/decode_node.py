"""The decode node of a disaggregated server, without a prefill node.

Such a node never computes more than one token of a prompt at a time, and may free the weights that a prefill needs. So
its connector brings no keys, and the scheduler feeds it each prompt token by token.
"""

from typing import Any


def options() -> dict[str, Any]:
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1 import base

    class Alone(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
        def _nothing(self, *args: Any, **kwargs: Any) -> None: ...

        start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing

        def get_num_new_matched_tokens(self, *args: Any) -> tuple[int, bool]:
            return 0, False

        def request_finished_all_groups(self, *args: Any) -> tuple[bool, None]:
            return False, None

        def build_connector_meta(self, *args: Any) -> Any:
            return base.KVConnectorMetadata()

    globals()[Alone.__name__] = Alone  # vLLM takes a connector by its name.
    transfers = KVTransferConfig(kv_connector=Alone.__name__, kv_connector_module_path=__name__, kv_role="kv_consumer")
    return {"kv_transfer_config": transfers, "long_prefill_token_threshold": 1}
