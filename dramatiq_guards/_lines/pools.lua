-- Whether a message must let a better one go first, which depends on the workers that could run that one.
--
-- The hash `served` says when a worker last reported that it serves each address.
local lines = require('lines')
local request = require('request')
local timers = require('timers')

local now = request.now
local pools = {}

-- Workers report once a second. A pool that has missed three reports is gone.
local GONE_AFTER = 3000
-- A pool that leaves its turn at a quota for this long is busy.
pools.BUSY_AFTER = 50

-- The process that asks will run these addresses' waiters itself, in their order.
local own = {}
for _, address in ipairs(request.input.addresses or {}) do own[address] = true end

function pools.gone_at(address)
  local served = tonumber(redis.call('HGET', request.prefix .. 'served', address) or 0)
  -- A report that is dated much later than now was made before the store's clock stepped back.
  return served > now + GONE_AFTER and 0 or served + GONE_AFTER
end

-- The address in words, if no worker serves it.
function pools.unserved_route(address)
  return pools.gone_at(address) <= now and (redis.call('HGET', request.prefix .. 'routes', address) or address) or nil
end

-- A lock keeps its order for a pool that is alive. A quota is not kept for one that is busy.
local function turn_kept_until(claim, address)
  local kept_until = pools.gone_at(address)
  if claim.kind ~= 'lock' then
    local due = timers.time_of(address, timers.KEY .. claim.key) or 0
    kept_until = math.min(kept_until, due + pools.BUSY_AFTER)
  end
  return own[address] and math.max(kept_until, now + pools.BUSY_AFTER) or kept_until
end

-- Until when a message of this rank and address must give way, or nothing if it need not.
-- Any change at the front of the line wakes it sooner.
function pools.give_way_until(claim, address, rank)
  local latest = now
  for other, entry in pairs(lines.heads(claim.key)) do
    if string.sub(entry, 1, lines.RANK_LENGTH) < rank then
      if other == address then return request.NEVER end
      latest = math.max(latest, turn_kept_until(claim, other))
    end
  end
  return latest > now and latest or nil
end

return pools
