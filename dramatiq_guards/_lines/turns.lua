-- Turns between the tenants of one priority at a key, by start-time fair queueing.
--
-- A start moves its tenant's tag forward by its cost over its weight, and the lowest tag goes first.
-- The clock is the tag of the last start. A tenant whose tag is behind the clock is a newcomer, so an idle
-- tenant saves nothing. A newcomer gets the entry tag, and goes ahead of the others with that tag.
--
-- The sorted set `turns:<priority>:<key>` has the clock, the entry tag and the tenants' tags. It exists only once
-- two tenants have met at that priority.
local ranks = require('ranks')
local request = require('request')
local states = require('states')

local turns = {}
local CLOCK, ENTRY, NEWCOMER, REGULAR = 'c', 'e', '0', '1'
local FIRST_TAG, FIRST_TURN = 1, '001.0000000000000'
-- The least part of a tag that shows in a turn.
local SMALLEST_STEP = 2e-12
-- How long tags outlast the last start. A ranking has each tenant's turn too, so they can go on from there.
local KEPT = 5 * request.lease
local rounds = {}

-- With the exponent first, tags of any size sort as text.
local function turn_of(tag, mark)
  local text = string.format('%.12e', tag)
  return string.sub(text, -2) .. string.sub(text, 1, 14) .. mark
end

local function tag_of(turn)
  return tonumber(string.sub(turn, 3, 16) .. 'e' .. string.sub(turn, 1, 2))
end

local function round_of(key, priority)
  local name = request.line_prefix .. 'turns:' .. priority .. ':' .. key
  if not rounds[name] then
    local scores = redis.call('ZMSCORE', name, CLOCK, ENTRY)
    rounds[name] = {name = name, clock = tonumber(scores[1]), entry = tonumber(scores[2]) or 0, turns = {}}
  end
  return rounds[name]
end

local function move_clock(round, tag)
  if round.clock and tag <= round.clock then return end
  round.clock, round.turns = tag, {}
  redis.call('ZADD', round.name, tag, CLOCK)
end

function turns.begin(key, priority)
  local round = round_of(key, priority)
  if round.clock then return end
  move_clock(round, FIRST_TAG)
  -- The tenant that started last is no newcomer.
  redis.call('ZADD', round.name, FIRST_TAG, REGULAR .. ranks.tenant(states.of(key).tenant))
  redis.call('PEXPIRE', round.name, KEPT)
end

local function look_up(round, tenant, known)
  local tags = redis.call('ZMSCORE', round.name, REGULAR .. tenant, NEWCOMER .. tenant)
  if (tonumber(tags[1]) or 0) >= round.clock then return turn_of(tonumber(tags[1]), REGULAR) end
  if (tonumber(tags[2]) or 0) >= round.clock then return turn_of(tonumber(tags[2]), NEWCOMER) end
  if known and tag_of(known) > round.entry then move_clock(round, tag_of(known)) end
  local tag = math.max(round.clock, round.entry)
  redis.call('ZADD', round.name, tag, NEWCOMER .. tenant)
  return turn_of(tag, NEWCOMER)
end

-- The tenant's next turn. `known` is one that it was given before: if the tags were lost, they go on from there.
function turns.of(key, priority, tenant, known)
  local round = round_of(key, priority)
  if not round.clock then return FIRST_TURN end
  if not round.turns[tenant] then
    local turn = look_up(round, tenant, known)
    round.turns[tenant] = turn
  end
  return round.turns[tenant]
end

-- Charges a start to its tenant. Returns whether tenants take turns here.
function turns.charge(key, priority, needs, cost)
  local round = round_of(key, priority)
  if not round.clock then return false end
  local tenant = ranks.tenant_at(key, needs)
  local turn = turns.of(key, priority, tenant)
  move_clock(round, tag_of(turn))
  -- The tag is rounded as a turn has it. It must still move, or a tenant with tiny costs would keep its turn.
  local next_turn = turn_of(round.clock + math.max(cost / needs.weight, round.clock * SMALLEST_STEP), REGULAR)
  round.turns[tenant] = next_turn
  redis.call('ZADD', round.name, tag_of(next_turn), REGULAR .. tenant)
  local beside_clock = string.format('(%.17g', round.clock)
  if string.sub(turn, -1) == NEWCOMER then
    -- Later newcomers join the next round. Otherwise a stream of them would stop the clock, and starve the rest.
    local next_round = redis.call('ZRANGEBYSCORE', round.name, beside_clock, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')
    round.entry = math.max(round.entry, tonumber(next_round[2]))
    redis.call('ZADD', round.name, round.entry, ENTRY)
  end
  -- Tags behind the clock mean nothing. Dropping a few at each start keeps up with those that starts add.
  local spent = redis.call('ZRANGEBYSCORE', round.name, '-inf', beside_clock, 'LIMIT', '0', '3')
  if spent[1] then redis.call('ZREM', round.name, unpack(spent)) end
  redis.call('PEXPIRE', round.name, KEPT)
  return true
end

return turns
