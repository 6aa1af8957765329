-- How long a waiter must give way to one of another address, which depends on the workers that could run that one.
--
-- The hash `served` says when a worker last reported that it serves each address.
local request = require('request')
local timers = require('timers')

local now = request.now
local pools = {SERVED = request.line_prefix .. 'served'}

-- Workers report once a second. A pool that has missed three reports is gone.
local GONE_AFTER = 3000
-- A pool that leaves its turn at a quota for this long is busy.
pools.BUSY_AFTER = 50

-- The process that asks will run these addresses' waiters itself, in their order.
local own, gone_at = {}, {}
for _, address in ipairs(request.input.addresses or {}) do own[address] = true end

function pools.is_own(address)
  return own[address]
end

function pools.gone_at(address)
  if not gone_at[address] then
    local served = own[address] and now or tonumber(redis.call('HGET', pools.SERVED, address) or 0)
    -- A report that is dated much later than now was made before the store's clock stepped back.
    gone_at[address] = served > now + GONE_AFTER and 0 or served + GONE_AFTER
  end
  return gone_at[address]
end

-- Until when a claim is kept for a waiter of this address, which this timer serves. A lock is kept for a pool that is
-- alive. A quota is not kept for one that is busy.
function pools.kept_until(claim, address, timer)
  if claim.kind == 'lock' then return pools.gone_at(address) end
  local kept_until = math.min(pools.gone_at(address), timers.time_of(address, timer) + pools.BUSY_AFTER)
  return own[address] and math.max(kept_until, now + pools.BUSY_AFTER) or kept_until
end

-- The set of the waiters that are behind this address's in an order. Each member is an address, a tab and a name.
-- They have no timers, because there may be very many. A heartbeat wakes them if the pool goes.
function pools.followers_of(address)
  return request.line_prefix .. 'followers:' .. address
end

return pools
