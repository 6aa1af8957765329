-- The records of waiters and lanes, and the totals that count them. None of them expires.
--
-- A waiter is one waiting message. Its id is the message's as a rule, and the key `body:<id>` has the encoded message.
--   origin    names the delivery that made it, so that a repeated one takes no second place
--   address   who can run it: its broker, queue and actor
--   state     behind, lane, asleep or taken (see docs/architecture.md)
--   at        the key that it waits for, while it is behind or asleep
--   ticket    its age
--   lane      the id of its lane. A waiter that was released for a fixed time has none
--   locks     the claims on locks in whose lines it stands, with its `rank` and `seat` in those lines
--   other_keys  the keys that it needs but does not stand in line for, so that operators can select it by them
--   costs     by key and rule, what it spends, where that is not 1
--   digest    stands for its claims, if the store will take all of them when it starts
--   deadline  when it stops waiting
--   copied    whether the broker has a safety copy, and `keeper`, the worker that keeps that copy
--   lease     while it is taken: its lease, with the `token` of its execution
--   granted   while it is taken: the `claims` and `receipts` of that execution, as JSON
--
-- A lane is the waiters of one address, priority and tenant that need the same claims, apart from `locks`.
-- The sorted set `lane:<id>` has those of them that wait for nothing else, oldest first.
--   address, priority, tenant, fair, weight, time_limit, claims   as in a request's `needs`
--   waiters   how many waiters name it
--   terms     stands for the limits in its claims, and `revised` is whether a review has changed them
--   at        the key that holds back its first waiter
--   places    by key, where it stands (see places.lua)
--   moves, kept_until   see lanes.lua
local request = require('request')

local prefix = request.prefix
local records = {}

-- A damaged record counts as missing.
local function parse(stored, id)
  local parsed, record = pcall(cjson.decode, stored)
  if not parsed or type(record) ~= 'table' then return false end
  record.id = id
  return record
end

local function table_of(name)
  local hash, loaded, edited = prefix .. name, {}, {}
  -- list_waiters.lua searches the hash's JSON as text.
  local rows = {hash = hash}

  function rows.get(id)
    if loaded[id] == nil then
      local stored = redis.call('HGET', hash, id)
      loaded[id] = stored and parse(stored, id)
    end
    return loaded[id] or nil
  end

  function rows.put(record)
    loaded[record.id], edited[record.id] = record, true
    return record
  end

  function rows.remove(record)
    loaded[record.id], edited[record.id] = false, true
  end

  request.savers[#request.savers + 1] = function()
    for id in pairs(edited) do
      local record = loaded[id]
      if record then
        record.id = nil
        redis.call('HSET', hash, id, cjson.encode(record))
        record.id = id
      else
        redis.call('HDEL', hash, id)
      end
    end
  end

  return rows
end

records.waiters, records.lanes = table_of('waiters'), table_of('lanes')
-- The id of each taken waiter, by the token of its execution.
records.TAKEN = prefix .. 'taken'

-- Waiters by the key that holds them and by actor, less those that are taken; and all of them by address.
records.BY_KEY, records.BY_ACTOR = request.shared_prefix .. 'counts', request.shared_prefix .. 'actors'
records.BY_ADDRESS = prefix .. 'addresses'
-- BY_KEY as a sorted set, so that operators find the longest lines at once.
records.RANKING = prefix .. 'ranking'
local changes = {[records.BY_KEY] = {}, [records.BY_ACTOR] = {}, [records.BY_ADDRESS] = {}}

function records.count(total, field, change)
  if field then changes[total][field] = (changes[total][field] or 0) + change end
end

function records.counted(total, field)
  return tonumber(redis.call('HGET', total, field) or 0) + (changes[total][field] or 0)
end

local function save_count(total, field, change)
  local count = redis.call('HINCRBY', total, field, change)
  if count <= 0 then redis.call('HDEL', total, field) end
  if total ~= records.BY_KEY then return end
  if count > 0 then
    redis.call('ZADD', records.RANKING, count, field)
  else
    redis.call('ZREM', records.RANKING, field)
  end
end

request.savers[#request.savers + 1] = function()
  for total, fields in pairs(changes) do
    for field, change in pairs(fields) do
      if change ~= 0 then save_count(total, field, change) end
    end
  end
end

-- An address is six characters for the broker, six for the queue, and the actor's name.
function records.actor_of(address)
  return string.sub(address, 13)
end

function records.body_name(id)
  return prefix .. 'body:' .. id
end

return records
