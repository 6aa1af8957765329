-- The waiters of formats 1 and 2.
--
-- A waiter that leaves is not taken out of its old lines, because workers of 0.2.0 pass over a missing record. The
-- names of those lines go to the set `old-keys`, and are deleted when no old waiter is left.
local ranks = require('ranks')
local request = require('request')
local states = require('states')

local V1, V2 = request.shared_prefix, request.prefix
local old_waiters = {KEYS = V2 .. 'old-keys'}

local function parse(stored)
  local parsed, record = pcall(cjson.decode, stored or '')
  return parsed and type(record) == 'table' and record or nil
end

-- Format 2 lists the waiters of each address that are not taken, each by its ticket and then its id.
-- Format 1 has no addresses, so its waiters are given an empty one, and are listed in the same way.
function old_waiters.list_of(address)
  return address == '' and V1 .. 'ages' or V2 .. 'ages:' .. address
end

-- A waiter of format 1 is a line of JSON, and then its message if the store has that.
function old_waiters.parse_first_format(stored)
  local split = string.find(stored, '\n', 1, true)
  return parse(split and string.sub(stored, 1, split - 1) or stored), split and string.sub(stored, split + 1)
end

function old_waiters.record(id)
  return parse(redis.call('HGET', V2 .. 'waiters', id))
end

-- The record and the message. Either may be missing.
function old_waiters.read(address, id)
  if address == '' then return old_waiters.parse_first_format(redis.call('HGET', V1 .. 'waiters', id) or '') end
  return old_waiters.record(id), redis.call('GET', V2 .. 'body:' .. id)
end

-- Format 2 added its origin to the id of a message's second waiter.
function old_waiters.message_id(id, origin)
  local added = '~' .. origin
  return string.sub(id, -#added) == added and string.sub(id, 1, -#added - 1) or id
end

local function keys_of(waiter, lane)
  local keys = {waiter.at}
  keys[#keys + 1] = waiter.lock
  for _, key in ipairs(waiter.other_keys or {}) do keys[#keys + 1] = key end
  for _, claim in ipairs(waiter.locks or {}) do keys[#keys + 1] = claim.key end
  for _, claim in ipairs(lane.claims or {}) do keys[#keys + 1] = claim.key end
  return keys
end

local function leave_first_format(key)
  redis.call('SADD', old_waiters.KEYS, V1 .. 'line:' .. key, V1 .. 'booked:' .. key)
  -- A state had no expiry while it had a line. Saving it has it swept once it is idle.
  local state = states.edit(key)
  state.reserved, state.listeners = nil, nil
end

local function leave_second_format(key, address, priority)
  local part, turns = address .. ':' .. key, string.format('%010.0f:', priority + 2 ^ 31) .. key
  redis.call('SADD', old_waiters.KEYS, V2 .. 'line:' .. part, V2 .. 'seats:' .. part, V2 .. 'lock-seats:' .. part)
  redis.call('SADD', old_waiters.KEYS, V2 .. 'lines:' .. key, V2 .. 'turns:0' .. turns)
  if string.find(key, '^circuit:') then redis.call('SADD', old_waiters.KEYS, V2 .. 'turns:1' .. turns) end
end

local function count_down(total, field)
  if field and redis.call('HINCRBY', V1 .. total, field, -1) <= 0 then redis.call('HDEL', V1 .. total, field) end
end

-- Returns the keys that it needed.
function old_waiters.remove(address, id, waiter)
  local prefix = address == '' and V1 or V2
  local lane = waiter.lane and parse(redis.call('HGET', prefix .. 'lanes', waiter.lane)) or {}
  local keys = keys_of(waiter, lane)
  for _, key in ipairs(keys) do
    if address == '' then leave_first_format(key) else leave_second_format(key, address, lane.priority or 0) end
  end
  if waiter.state == 'taken' then
    redis.call('HDEL', V2 .. 'taken', waiter.lease.token)
  elseif waiter.state then
    count_down('counts', waiter.state == 'lane' and lane.at or waiter.at or waiter.lock)
    count_down('actors', waiter.actor or lane.actor or string.sub(address, 13))
  end
  if waiter.state == 'lane' then redis.call('ZREM', prefix .. 'lane:' .. waiter.lane, id) end
  redis.call('ZREM', old_waiters.list_of(address), ranks.ticket(waiter) .. id)
  redis.call('HDEL', prefix .. 'waiters', id)
  redis.call('UNLINK', prefix .. 'body:' .. id)
  return keys
end

-- For a safety copy that has no waiter of this format. Gives its fate (see keep.lua), if it has an old one.
function old_waiters.fate_of(copy, broker_name)
  -- It may have been purged, which only its move will tell.
  if redis.call('HEXISTS', V1 .. 'waiters', copy.origin) == 1 then return 'ask' end
  for _, id in ipairs({copy.id, copy.id .. '~' .. copy.origin}) do
    local waiter = old_waiters.record(id)
    if waiter and waiter.origin == copy.origin and waiter.address ~= '' then
      local route, ending = redis.call('HGET', V2 .. 'routes', waiter.address), "' of " .. broker_name
      if route and waiter.state ~= 'taken' and string.sub(route, -#ending) ~= ending then
        old_waiters.remove(waiter.address, id, waiter)
        return 'send'
      end
      waiter.keeper = request.worker
      redis.call('HSET', V2 .. 'waiters', id, cjson.encode(waiter))
      return 'keep'
    end
  end
end

return old_waiters
