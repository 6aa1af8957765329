-- A worker's heartbeat. It says which addresses the worker serves, and tidies up. See Beat in heartbeat.py.
local leases = require('leases')
local notices = require('notices')
local pools = require('pools')
local records = require('records')
local request = require('request')
local timers = require('timers')

local now, prefix, shared_prefix = request.now, request.prefix, request.shared_prefix
local AT_ONCE = 100
-- See upgrade.lua.
local SIGNS_OF_OLD_FORMATS = {
  shared_prefix .. 'waiters', prefix .. 'waiters', prefix .. 'routes', prefix .. 'epoch',
  prefix .. 'old-keys', prefix .. 'shown-to',
}

-- A full Redis lets a script write only if it begins by deleting.
redis.call('ZREMRANGEBYSCORE', shared_prefix .. 'open', '-inf', now)
redis.call('ZREMRANGEBYSCORE', prefix .. 'spent', '-inf', now)

-- This ends before the worker's leases do, so a worker that stalls is known to be silent by then. It does not count
-- from now, because the worker may have stalled since it renewed them.
local heard_for = math.ceil(math.min(request.input.renewed_since - now, 0) + request.lease * 0.9)
if heard_for > 0 then redis.call('SET', prefix .. 'beat:' .. request.worker, 1, 'PX', heard_for) end

-- When the store's data began. A new epoch tells workers that it was lost.
local epoch = tonumber(redis.call('GET', request.line_prefix .. 'epoch')) or now
redis.call('SET', request.line_prefix .. 'epoch', epoch, 'PX', math.max(request.lease, 3000))

local addresses, has_more = redis.call('HKEYS', records.BY_ADDRESS), false
for _, address in ipairs(addresses) do
  local gone_at = pools.gone_at(address)
  local followers = gone_at <= now and redis.call('SPOP', pools.followers_of(address), AT_ONCE) or {}
  for _, follower in ipairs(followers) do
    local its_address, name = string.match(follower, '^(.*)\t(.*)$')
    timers.advance(its_address, timers.WAITER .. name, now)
  end
  has_more = has_more or #followers == AT_ONCE
end
timers.save()

local due_in = {}
for _, address in ipairs(addresses) do due_in[address] = timers.first(address) - now end
for _, address in ipairs(request.input.addresses) do
  if due_in[address] then redis.call('HSET', pools.SERVED, address, now) end
end

return request.answer({
  now = now,
  due_in = next(due_in) and due_in,
  epoch = epoch,
  is_subscribed = leases.is_connected(request.worker),
  has_more = require('sweep')(AT_ONCE) or has_more,
  has_old_waiters = redis.call('EXISTS', unpack(SIGNS_OF_OLD_FORMATS)) > 0,
  notices = request.list(notices.take()),
})
