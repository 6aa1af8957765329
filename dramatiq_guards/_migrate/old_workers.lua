-- What workers of 0.2.0 need while they run beside these.
--
-- They would send on, to run again, each safety copy whose waiter they cannot find. So each waiter that has a copy
-- is shown to them as one of theirs that has been taken, which they leave alone. The set `shown` has those ids.
local request = require('request')

local OLD_WAITERS, OLD_EPOCH = request.prefix .. 'waiters', request.prefix .. 'epoch'
-- `shown-to` says how far the waiters that were there before the old workers have been shown, as a cursor.
local SHOWN, SHOWN_TO = request.prefix .. 'shown', request.prefix .. 'shown-to'
local AT_ONCE = 200
local old_workers = {}
local are_running

-- Only their heartbeats keep this key alive.
function old_workers.are_running()
  if are_running == nil then are_running = redis.call('EXISTS', OLD_EPOCH) == 1 end
  return are_running
end

function old_workers.show(waiter)
  if not old_workers.are_running() then return end
  local id = waiter.id .. '~' .. waiter.origin
  local record = {origin = waiter.origin, ticket = waiter.ticket, address = '', state = 'taken', lease = {token = ''}}
  -- One of their own may have this id, if the broker has delivered a message twice.
  if redis.call('HSETNX', OLD_WAITERS, id, cjson.encode(record)) == 1 then redis.call('SADD', SHOWN, id) end
  require('records').edit(waiter).shown = true
end

function old_workers.hide(waiter)
  local id = waiter.id .. '~' .. waiter.origin
  if redis.call('SREM', SHOWN, id) == 1 then redis.call('HDEL', OLD_WAITERS, id) end
  -- An old worker may keep its copy by now, so all must hear of its end.
  waiter.keeper = nil
end

local function show_some()
  local cursor = redis.call('GET', SHOWN_TO)
  if cursor == '0' then return false end
  local records = require('records')
  local page = redis.call('HSCAN', records.waiters.name, cursor or '0', 'COUNT', AT_ONCE)
  for index = 1, #page[2], 2 do
    local waiter = records.waiters.get(page[2][index])
    if waiter.copied then old_workers.show(waiter) end
  end
  redis.call('SET', SHOWN_TO, page[1])
  -- They send no copy on for two seconds after their epoch has begun.
  if tostring(page[1]) ~= '0' then redis.call('SET', OLD_EPOCH, request.now, 'KEEPTTL') end
  return true
end

local function hide_some()
  local ids = redis.call('SPOP', SHOWN, AT_ONCE)
  if ids[1] then redis.call('HDEL', OLD_WAITERS, unpack(ids)) end
  redis.call('DEL', SHOWN_TO)
  return ids[1] ~= nil
end

-- Follows their coming and going. Returns whether more may be left to do.
function old_workers.follow()
  if old_workers.are_running() then return show_some() end
  return hide_some()
end

return old_workers
