-- Waiters and lanes, read once and written once. Neither expires.
--
-- A waiter is one waiting message: a line of JSON, then the encoded message if the store holds it.
-- A lane is the waiters of one actor that need the same rate and circuit claims, oldest first.
local function table_of(name, read, write)
  local key, loaded, edited = prefix .. name, {}, {}
  local records = {key = key, read = read}

  function records.get(id)
    if loaded[id] == nil then
      local stored = redis_call('HGET', key, id)
      loaded[id] = stored and read(id, stored) or false
    end
    return loaded[id] or nil
  end

  function records.put(record)
    loaded[record.id], edited[record.id] = record, true
    return record
  end

  function records.remove(record)
    loaded[record.id], edited[record.id] = false, true
  end

  function records.save()
    for id in pairs(edited) do
      if loaded[id] then redis_call('HSET', key, id, write(loaded[id])) else redis_call('HDEL', key, id) end
    end
  end

  return records
end

-- The work that a script may still do, in rough units of one waiter. It keeps every script short.
local budget = 0
local bytes_read, BYTES_A_UNIT, MOST_BYTES = 0, 20000, 500000

local waiters = table_of('waiters', function(id, stored)
  local split = string.find(stored, '\n', 1, true)
  local waiter = decode(split and string.sub(stored, 1, split - 1) or stored)
  waiter.id, waiter.message = id, split and string.sub(stored, split + 1)
  bytes_read = bytes_read + #stored
  return waiter
end, function(waiter)
  local id, message = waiter.id, waiter.message
  waiter.id, waiter.message = nil, nil
  local header = encode(waiter)
  waiter.id, waiter.message = id, message
  return message and header .. '\n' .. message or header
end)

local lanes = table_of('lanes', function(_, stored) return decode(stored) end, encode)

local function save_records()
  waiters.save()
  lanes.save()
end

local function count_up(hash, field, change)
  if field and change ~= 0 and redis_call('HINCRBY', prefix .. hash, field, change) <= 0 then
    redis_call('HDEL', prefix .. hash, field)
  end
end

-- A ticket is a place in every line at once. It counts hundredths of a millisecond since 2025.
local TICKET_EPOCH = 1735689600000

local function ticket_at(time)
  return (time - TICKET_EPOCH) * 100
end

local function waited_since(ticket)
  return max(0, now - TICKET_EPOCH - floor(ticket / 100))
end

local last_ticket

local function new_ticket()
  last_ticket = last_ticket or tonumber(redis_call('GET', prefix .. 'ticket') or -NEVER)
  last_ticket = max(last_ticket, ticket_at(now)) + 1
  redis_call('SET', prefix .. 'ticket', last_ticket, 'PX', request.lease)
  return last_ticket
end

-- The member and ticket at one rank of a sorted set.
local function entry_at(name, rank)
  local entry = redis_call('ZRANGE', prefix .. name, rank, rank, 'WITHSCORES')
  return entry[1], entry[2] and tonumber(entry[2])
end
