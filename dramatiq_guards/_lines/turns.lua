-- Turns between the tenants of one band of a key's line, by start-time fair queueing.
--
-- A start moves its tenant's tag forward by its cost over its weight, and the lowest tag goes first.
-- The clock is the tag of the last start. A tenant whose tag is behind the clock is a newcomer, so an idle
-- tenant saves nothing. A newcomer gets the tag of the door, and goes ahead of the others with that tag.
--
-- The sorted set `turns:<band>:<key>` has the clock, the door and the tags. It exists only while tenants
-- share the band: lines.lua removes it.
local ranks = require('ranks')
local request = require('request')
local states = require('states')

local turns = {}
local CLOCK, DOOR, TENANT = 'c', 'd', 't'
local loaded = {}

local function score(round, member)
  return tonumber(redis.call('ZSCORE', round.name, member))
end

local function round_of(key, band)
  local name = request.prefix .. 'turns:' .. band .. ':' .. key
  if not loaded[name] then
    loaded[name] = {name = name}
    loaded[name].clock = score(loaded[name], CLOCK)
  end
  return loaded[name]
end

local function move_clock(round, tag)
  if round.clock and tag <= round.clock then return end
  round.clock = tag
  redis.call('ZADD', round.name, tag, CLOCK)
end

function turns.have_begun(key, band)
  return round_of(key, band).clock ~= nil
end

function turns.begin(key, band)
  local round = round_of(key, band)
  if round.clock then return end
  move_clock(round, ranks.FIRST_TAG)
  -- The tenant that started last is no newcomer.
  redis.call('ZADD', round.name, ranks.FIRST_TAG, TENANT .. (states.of(key).tenant or ''))
end

-- The turn that the tenant's starts have earned it, unless it is a newcomer.
function turns.earned(key, band, tenant)
  local round = round_of(key, band)
  local tag = round.clock and score(round, TENANT .. (tenant or ''))
  return tag and tag >= round.clock and ranks.turn(tag) or nil
end

function turns.at_clock(key, band)
  return ranks.turn(round_of(key, band).clock or ranks.FIRST_TAG, true)
end

function turns.of_newcomer(key, band)
  local round = round_of(key, band)
  return round.clock and ranks.turn(math.max(round.clock, score(round, DOOR) or 0), true) or ranks.FIRST_TURN
end

function turns.next_of(key, band, tenant)
  return turns.earned(key, band, tenant) or turns.of_newcomer(key, band)
end

-- Makes sure that nobody who comes later gets a turn before this one.
function turns.skip_to(key, band, turn)
  turns.begin(key, band)
  move_clock(round_of(key, band), ranks.tag_of(turn))
end

-- Charges a start, which had this turn, to its tenant.
function turns.use(key, band, tenant, turn, charge)
  local round = round_of(key, band)
  if not round.clock then return end
  move_clock(round, ranks.tag_of(turn))
  -- The tag is rounded as a rank has it. It must still move, or a tenant with tiny costs would keep its turn.
  local tag = ranks.tag_of(ranks.turn(round.clock + math.max(charge, round.clock * ranks.SMALLEST_STEP)))
  redis.call('ZADD', round.name, tag, TENANT .. (tenant or ''))
  local beside_clock = string.format('(%.17g', round.clock)
  if ranks.is_newcomers(turn) then
    -- Later newcomers join the next round. Otherwise a stream of them would stop the clock, and starve the rest.
    local next_round = redis.call('ZRANGEBYSCORE', round.name, beside_clock, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    redis.call('ZADD', round.name, 'GT', next_round[2], DOOR)
  end
  -- Tags behind the clock mean nothing. Dropping a few at each start keeps up with those that starts add.
  local spent = redis.call('ZRANGEBYSCORE', round.name, '-inf', beside_clock, 'LIMIT', 0, 2)
  for _, member in ipairs(spent) do redis.call('ZREM', round.name, member) end
end

return turns
