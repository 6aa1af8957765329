-- The records of waiters, needs, lanes and groups, and the totals that count them. None of them expires.
--
-- A waiter is one waiting message. The hash `bodies` has the encoded message under the waiter's name.
--   id, origin  the message's id, and what names the delivery that made the waiter
--   ticket      its age
--   first_waited  if its message has waited before, when it first did
--   needs       the name of its needs, which all waiters that need the same share (see claims.py)
--   state       nothing while it is in its lane. Otherwise behind, alone, booked, asleep or taken.
--               Between two of these, within one script, it is loose
--   at          with a state, the key that it waits for
--   follows     while it is behind only waiters of another address, that address (see pools.lua)
--   moves       how often it has gone from one key's line to another's
--   free        whether its wait costs no attempt. Otherwise whoever reads the message counts one
--   deadline    when it stops waiting
--   priority    one that it has inherited, which beats that of its needs
--   aside       whether only workers that have its actor may take it
--   yielded     whether it has left its orders while its quota is paused
--   copied      whether the broker has a safety copy, and `keeper`, the worker that keeps that copy
--   shown       whether workers of 0.2.0 have been shown that it exists (see old_workers.lua)
--   lease       while it is taken: its lease, with the `token` of its run
--   grant       while it is taken: the `receipts` of its claims, if it has taken them
--   lapses      how many of its leases have lapsed
-- groups.lua describes lanes and groups.
local request = require('request')

local prefix = request.line_prefix
local records = {BODIES = prefix .. 'bodies'}
local edited = {}

-- A script reads a record once, and writes it once, at its end. The field `name` is not stored.
local function hash_of(name)
  local hash, loaded, removed = {name = prefix .. name}, {}, {}

  function hash.get(record_name)
    if loaded[record_name] == nil then
      local stored = redis.call('HGET', hash.name, record_name)
      loaded[record_name] = stored and cjson.decode(stored)
      if stored then loaded[record_name].name = record_name end
    end
    return loaded[record_name] or nil
  end

  function hash.add(record)
    loaded[record.name], edited[record] = record, true
    return record
  end

  function hash.remove(record)
    loaded[record.name], removed[#removed + 1] = false, record.name
  end

  function hash.save()
    local fields = {}
    for record_name, record in pairs(loaded) do
      if edited[record] then
        record.name = nil
        fields[#fields + 1], fields[#fields + 2] = record_name, cjson.encode(record)
        record.name = record_name
      end
    end
    if removed[1] then redis.call('HDEL', hash.name, unpack(removed)) end
    if fields[1] then redis.call('HSET', hash.name, unpack(fields)) end
  end

  return hash
end

records.waiters, records.lanes, records.groups = hash_of('waiters'), hash_of('lanes'), hash_of('groups')
local stored_needs, given_needs = hash_of('needs'), request.input.needs or {}

function records.edit(record)
  edited[record] = true
  return record
end

-- A waiter's needs, with what has changed for that waiter alone.
function records.needs_of(waiter)
  local needs = given_needs[waiter.needs] or stored_needs.get(waiter.needs)
  if not (waiter.priority or waiter.aside or waiter.yielded) then return needs end
  return setmetatable({
    priority = waiter.priority and math.min(waiter.priority, needs.priority),
    address = waiter.aside and needs.address .. ' ' .. needs.actor,
    orders = waiter.yielded and {},
    lane = needs.lane .. (waiter.priority or '') .. (waiter.aside and 'a' or '') .. (waiter.yielded and 'y' or ''),
  }, {__index = needs})
end

-- Waiters by the key that holds them and by broker and actor, less those that are taken; all of them by address and
-- by needs. The first is a sorted set, so that operators find the longest lines at once.
local BY_KEY, BY_ACTOR = prefix .. 'counts', prefix .. 'actors'
local BY_ADDRESS, BY_NEEDS = prefix .. 'addresses', prefix .. 'users'
records.BY_KEY, records.BY_ACTOR, records.BY_ADDRESS, records.BY_NEEDS = BY_KEY, BY_ACTOR, BY_ADDRESS, BY_NEEDS
local changes = {[BY_KEY] = {}, [BY_ACTOR] = {}, [BY_ADDRESS] = {}, [BY_NEEDS] = {}}

function records.count(total, field, change)
  if field then changes[total][field] = (changes[total][field] or 0) + change end
end

function records.waiting_at(key)
  return tonumber(redis.call('ZSCORE', BY_KEY, key) or 0) + (changes[BY_KEY][key] or 0)
end

-- Calls `on_first` for each field that was not counted before, and `on_none` for each that no longer is.
local function save_total(total, on_first, on_none)
  for field, change in pairs(changes[total]) do
    local count = change ~= 0 and redis.call('HINCRBY', total, field, change)
    if count and count <= 0 then
      redis.call('HDEL', total, field)
      if on_none then on_none(field) end
    elseif count == change and on_first then
      on_first(field)
    end
  end
end

function records.save()
  for key, change in pairs(changes[BY_KEY]) do
    if change ~= 0 and tonumber(redis.call('ZINCRBY', BY_KEY, change, key)) <= 0 then
      redis.call('ZREM', BY_KEY, key)
    end
  end
  save_total(BY_ACTOR)
  save_total(BY_ADDRESS, function(address)
    -- Its workers get time to report, before it counts as gone (see pools.lua).
    if not string.find(address, ' ') then redis.call('HSET', prefix .. 'served', address, request.now) end
  end, function(address)
    redis.call('HDEL', prefix .. 'served', address)
    redis.call('UNLINK', prefix .. 'due:' .. address, prefix .. 'reviews:' .. address)
  end)
  save_total(BY_NEEDS, function(name)
    redis.call('HSET', stored_needs.name, name, cjson.encode(given_needs[name]))
  end, function(name)
    redis.call('HDEL', stored_needs.name, name)
  end)
  records.waiters.save()
  records.lanes.save()
  records.groups.save()
end

return records
