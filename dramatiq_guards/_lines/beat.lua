-- A worker's heartbeat. It says which addresses the worker serves, and tidies up.
-- Input:  addresses, and renewed_since: a time after which the worker has renewed all its leases
-- Reply:  now; due_in: by address, for all that have waiters; epoch; is_subscribed; more_to_sweep; has_format_1;
--         notices
local ages = require('ages')
local leases = require('leases')
local notices = require('notices')
local records = require('records')
local reply = require('reply')
local request = require('request')
local timers = require('timers')

local now, prefix, shared_prefix = request.now, request.prefix, request.shared_prefix
local SWEPT_AT_ONCE = 100

-- A full Redis lets a script write only if it begins by deleting.
redis.call('ZREMRANGEBYSCORE', shared_prefix .. 'open', '-inf', now)
redis.call('ZREMRANGEBYSCORE', prefix .. 'spent', '-inf', now)

-- This ends before the worker's leases do, so a worker that stalls is known to be silent by then. It does not count
-- from now, because the worker may have stalled since it renewed them.
local heard_for = math.ceil(math.min(request.input.renewed_since - now, 0) + request.lease * 0.9)
if heard_for > 0 then redis.call('SET', prefix .. 'beat:' .. request.worker, 1, 'PX', heard_for) end

-- When the store's data began. A new epoch tells workers that it was lost.
local epoch = tonumber(redis.call('GET', prefix .. 'epoch')) or now
redis.call('SET', prefix .. 'epoch', epoch, 'PX', math.max(request.lease, 3000))

local has_format_1 = redis.call('EXISTS', shared_prefix .. 'waiters') == 1
if not has_format_1 and redis.call('EXISTS', prefix .. 'waiters') == 0 then
  -- These are empty already, unless someone has deleted the waiters.
  redis.call('UNLINK', records.BY_KEY, records.BY_ACTOR, records.BY_ADDRESS, prefix .. 'lanes', records.TAKEN)
  redis.call('UNLINK', records.RANKING)
end

local due_in = {}
for _, address in ipairs(redis.call('HKEYS', prefix .. 'routes')) do
  local _, at = timers.first(address)
  if at or records.counted(records.BY_ADDRESS, address) > 0 then
    due_in[address] = (at or request.NEVER) - now
  else
    redis.call('HDEL', prefix .. 'routes', address)
    redis.call('HDEL', prefix .. 'served', address)
    redis.call('UNLINK', ages.name_of(address))
  end
end
for _, address in ipairs(request.input.addresses) do
  if due_in[address] then redis.call('HSET', prefix .. 'served', address, now) end
end

return reply.with({
  now = now,
  due_in = next(due_in) and due_in,
  epoch = epoch,
  is_subscribed = leases.is_connected(request.worker),
  more_to_sweep = require('sweep')(SWEPT_AT_ONCE),
  has_format_1 = has_format_1,
  notices = reply.list(notices.take()),
})
