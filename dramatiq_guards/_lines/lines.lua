-- A key's line. Each address has its own part, a sorted set of entries, so that a worker finds what it
-- can run without passing anything else. The hash `lines:<key>` has the first entry of each part.
--
-- An entry is a rank (see ranks.lua), then a mark for a waiter or a lane, then its id.
local ranks = require('ranks')
local request = require('request')
local timers = require('timers')

local prefix = request.prefix
local lines = {RANK_LENGTH = 43, WAITER = 'w', LANE = 'l'}

-- By key and then by address: each part's first entry, its head, as it is now and as the hash has it.
local heads, stored = {}, {}
-- By key: the bands that an entry has left.
local thinned = {}

function lines.part_of(key, address)
  return prefix .. 'line:' .. address .. ':' .. key
end

function lines.heads(key)
  if not heads[key] then
    local fields, found = redis.call('HGETALL', prefix .. 'lines:' .. key), {}
    for index = 1, #fields, 2 do found[fields[index]] = fields[index + 1] end
    heads[key] = found
  end
  return heads[key]
end

local function read_head(key, address)
  local all = lines.heads(key)
  stored[key] = stored[key] or {}
  if stored[key][address] == nil then stored[key][address] = all[address] or false end
  all[address] = redis.call('ZRANGE', lines.part_of(key, address), '0', '0')[1]
end

-- Returns the mark and the id.
function lines.parse(entry)
  return string.sub(entry, lines.RANK_LENGTH + 1, lines.RANK_LENGTH + 1), string.sub(entry, lines.RANK_LENGTH + 2)
end

function lines.front(key, address, count)
  return redis.call('ZRANGE', lines.part_of(key, address), 0, count - 1)
end

function lines.size(key)
  local size = 0
  for address in pairs(lines.heads(key)) do size = size + redis.call('ZCARD', lines.part_of(key, address)) end
  return size
end

-- One entry of this band, if the line has any.
function lines.any_in_band(key, band)
  for address, entry in pairs(lines.heads(key)) do
    if ranks.band_in(entry) < band then
      entry = redis.call('ZRANGEBYLEX', lines.part_of(key, address), '[' .. band, '+', 'LIMIT', 0, 1)[1]
    end
    if entry and ranks.band_in(entry) == band then return entry end
  end
end

-- The first records that have a seat of the same band and tenant in the sorted set `name`, whose members are
-- a seat and an id. `occupant(id, member)` gives the record, or nothing if it no longer sits there.
function lines.first_seated(name, seat, most, occupant)
  local group, found = ranks.band_in(seat) .. ranks.turn_in(seat), {}
  for _, member in ipairs(redis.call('ZRANGEBYLEX', name, '[' .. group, '(' .. group .. ':', 'LIMIT', 0, most)) do
    local record = occupant(string.sub(member, lines.RANK_LENGTH + 1), member)
    if record then found[#found + 1] = record else redis.call('ZREM', name, member) end
  end
  return found
end

-- Has the workers of each address look at its part again. Returns whether there is a line.
function lines.wake(key)
  local all = lines.heads(key)
  for address in pairs(all) do timers.advance(address, timers.KEY .. key, request.now) end
  return next(all) ~= nil
end

function lines.add(key, address, entry)
  redis.call('ZADD', lines.part_of(key, address), '0', entry)
  local head = lines.heads(key)[address]
  if not head or entry <= head then read_head(key, address) end
end

function lines.remove(key, address, entry)
  redis.call('ZREM', lines.part_of(key, address), entry)
  thinned[key] = thinned[key] or {}
  thinned[key][ranks.band_in(entry)] = true
  if lines.heads(key)[address] ~= entry then return end
  read_head(key, address)
  if not heads[key][address] then timers.clear(address, timers.KEY .. key) end
  lines.wake(key)
end

request.savers[#request.savers + 1] = function()
  for key, before in pairs(stored) do
    for address, old_head in pairs(before) do
      local head = heads[key][address]
      if head and head ~= old_head then
        redis.call('HSET', prefix .. 'lines:' .. key, address, head)
      elseif not head then
        redis.call('HDEL', prefix .. 'lines:' .. key, address)
        redis.call('ZREM', prefix .. 'reviews:' .. address, timers.KEY .. key)
      end
    end
  end
  -- Turns last only as long as their band of the line, so a tenant saves up neither credit nor debt.
  for key, bands in pairs(thinned) do
    for band in pairs(bands) do
      if not lines.any_in_band(key, band) then redis.call('UNLINK', prefix .. 'turns:' .. band .. ':' .. key) end
    end
  end
end

return lines
