import dramatiq


@dramatiq.actor(rate_limit="billing", overlap_key="{order_id}", exception_threshold=True, store_results=True)
def charge(order_id):
    return order_id * 2
