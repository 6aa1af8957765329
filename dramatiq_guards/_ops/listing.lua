-- Waiters as operators see and select them. Nothing here reads a message.
local lines = require('lines')
local places = require('places')
local ranks = require('ranks')
local records = require('records')
local waiters = require('waiters')

local listing = {}

-- Every key that the waiter needs, whichever holds it now.
function listing.keys_of(waiter)
  local keys, lane = {}, waiters.lane_of(waiter)
  for _, claim in ipairs(lane and lane.claims or {}) do keys[#keys + 1] = claim.key end
  for _, claim in ipairs(waiter.locks or {}) do keys[#keys + 1] = claim.key end
  for _, key in ipairs(waiter.other_keys or {}) do keys[#keys + 1] = key end
  keys[#keys + 1] = waiter.at
  return keys
end

-- See Listed in operator_replies.py.
function listing.row_of(waiter)
  return {
    ticket = waiter.ticket,
    id = waiter.id,
    address = waiter.address,
    key = waiters.key_of(waiter),
    waited = ranks.waited_since(waiter.ticket),
  }
end

-- The first lanes that stand in one address's line on a key, and how many there are in all.
function listing.lanes_at(key, address, most)
  local name, lanes = places.seats_of(key, address), {}
  for _, seat in ipairs(redis.call('ZRANGE', name, 0, most - 1)) do
    lanes[#lanes + 1] = records.lanes.get(string.sub(seat, lines.RANK_LENGTH + 1))
  end
  return lanes, redis.call('ZCARD', name)
end

return listing
